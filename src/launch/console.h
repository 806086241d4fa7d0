#pragma once

#include <array>
#include <optional>
#include <string>

#include "os/descriptor.h"

/// The line from the ranks to a `heddle run` that collects their output, which gives each rank pipes of its own.
namespace heddle {

/// For stdout and stderr.
using OutputEnds = std::array<Descriptor, 2>;

struct OutputPipes {
  OutputPipes();
  /// "NAME=VALUE", for the environment of a process that writes to these pipes and inherits `console`.
  [[nodiscard]] std::string variable(int console) const;

  OutputEnds reading;
  OutputEnds writing;
};

struct ConsoleMessage {
  enum class Kind : char {
    kFirstRank,  ///< `rank` is that of the process that `heddle run` started. `text` is the watchdog's seconds.
    kNewRank,    ///< `rank` writes to `pipes`.
    kFailure,    ///< `text` is to be printed last.
  };
  Kind kind;
  int rank = 0;
  std::string text = {};
  OutputEnds pipes = {};
};

/// `heddle run`'s end and the ranks'.
std::array<Descriptor, 2> open_console();
/// Does not wait.
std::optional<ConsoleMessage> receive_on_console(const Descriptor& console);

/// This process's end. Empty unless both stdout and stderr still lead to `heddle run`.
std::optional<int> own_console();
/// False if there is none.
bool send_to_console(const ConsoleMessage& message);

}  // namespace heddle
