#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace heddle {

/// How far each name in a log has come, and which of its values a resumed run replaces. A logger collects discards
/// here, so that it rewrites its file once for all the names of a flush, and not at all if none goes back.
class LoggedSteps {
 public:
  void note_written(std::string_view name, std::int64_t step);
  void note_unwritten(std::string_view name, std::int64_t step);
  /// After a flush, which has written all values and carried out all discards.
  void note_flushed();

  /// If so, flush before `discard`, which applies only to what is written.
  [[nodiscard]] bool has_unwritten(const std::vector<std::string>& names) const;
  void discard(const std::vector<std::string>& names, std::int64_t step);

  /// The number of names that have written values to lose.
  [[nodiscard]] std::size_t discards() const { return discards_; }
  /// Which of the discards, in the order of the calls, takes this written value.
  [[nodiscard]] std::optional<std::size_t> discard_of(std::string_view name, std::int64_t step) const;
  /// The length of all names, each with a separator.
  [[nodiscard]] std::size_t name_bytes() const { return name_bytes_; }

 private:
  struct Discard {
    std::int64_t from_step;
    std::size_t number;
  };
  struct History {
    std::int64_t last_step;
    bool has_unwritten = false;
    std::optional<Discard> discard = {};
  };

  History& note(std::string_view name, std::int64_t step);

  std::map<std::string, History, std::less<>> by_name_;
  std::size_t discards_ = 0;
  std::size_t name_bytes_ = 0;
};

}  // namespace heddle
