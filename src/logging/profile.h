#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "comm/group.h"
#include "device/timeline.h"

namespace heddle {

/// The file that `HEDDLE_PROFILE` asks for, if any.
std::optional<std::filesystem::path> requested_trace();

/// Brings every rank's timeline to rank 0, which writes them as one trace, and at the end prints the mean step.
class Profile {
 public:
  /// Collective. `world` must have a timeline.
  Profile(std::filesystem::path trace, Group& world);
  ~Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  /// Collective.
  void end_step(Group& world, CallSite site);

 private:
  /// What a rank sends first. Its spans follow.
  struct Figures {
    std::array<double, kPhases> microseconds;
    double now;
    double allocated_mib;
    double peak_mib;
  };

  void take_in(int rank, const std::string& message);
  void end_trace();
  [[nodiscard]] std::string table() const;

  std::filesystem::path path_;
  c10::Device device_;
  std::shared_ptr<Timeline> timeline_;
  std::ofstream trace_;
  std::vector<Figures> sums_;  // by rank; empty except on rank 0
  std::int64_t steps_ = 0;
};

}  // namespace heddle
