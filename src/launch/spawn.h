#pragma once

#include <sys/types.h>

#include <optional>

namespace heddle {

/// What a host's first rank hands to a rank that it starts.
struct Inheritance {
  int rank;
  int board_descriptor;
};

/// Runs this program again, as it was first run.
pid_t spawn_rank(const Inheritance& info);

/// Set if `spawn_rank` started this process.
const std::optional<Inheritance>& inheritance();

}  // namespace heddle
