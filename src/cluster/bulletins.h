#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

namespace heddle {

/// Keys and values by which ranks find each other, as a log in shared memory. Safe from any thread, and free of locks
/// between processes, which a stopped one could keep.
class Bulletins {
 public:
  enum class Reach : std::uint8_t { kThisHost, kAllHosts };
  struct Bulletin {
    std::string_view key;
    std::string_view value;
    Reach reach;
  };

  /// `memory` starts as zeros.
  explicit Bulletins(std::span<std::byte> memory) : memory_(memory) {}

  void post(std::string_view key, std::string_view value, Reach reach);
  /// Whether half of the log is still free. Bulletins that the job can do without should leave that to connections.
  [[nodiscard]] bool has_room_to_spare() const;
  [[nodiscard]] std::optional<std::string> find(std::string_view key);
  /// The bulletin at `cursor`, which starts at 0 and is moved past it.
  [[nodiscard]] std::optional<Bulletin> next(std::size_t& cursor) const;

 private:
  std::span<std::byte> memory_;
  std::mutex mutex_;
  std::unordered_map<std::string_view, std::string_view> index_;
  std::size_t indexed_ = 0;
};

}  // namespace heddle
