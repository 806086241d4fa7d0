#include "logging/logged_steps.h"

#include <algorithm>

namespace heddle {

LoggedSteps::History& LoggedSteps::note(std::string_view name, std::int64_t step) {
  auto found = by_name_.find(name);
  if (found == by_name_.end()) {
    found = by_name_.emplace(name, History{step}).first;
    name_bytes_ += name.size() + 1;
  }
  found->second.last_step = std::max(found->second.last_step, step);
  return found->second;
}

void LoggedSteps::note_written(std::string_view name, std::int64_t step) { note(name, step); }

void LoggedSteps::note_unwritten(std::string_view name, std::int64_t step) { note(name, step).has_unwritten = true; }

void LoggedSteps::note_flushed() {
  for (auto& entry : by_name_) entry.second = {entry.second.last_step};
  discards_ = 0;
}

bool LoggedSteps::has_unwritten(const std::vector<std::string>& names) const {
  return std::ranges::any_of(names, [&](const std::string& name) {
    const auto found = by_name_.find(name);
    return found != by_name_.end() && found->second.has_unwritten;
  });
}

void LoggedSteps::discard(const std::vector<std::string>& names, std::int64_t step) {
  for (const std::string& name : names) {
    const auto found = by_name_.find(name);
    if (found == by_name_.end() || found->second.last_step < step) continue;
    std::optional<Discard>& earlier = found->second.discard;
    earlier = earlier ? Discard{std::min(step, earlier->from_step), earlier->number} : Discard{step, discards_++};
  }
}

std::optional<std::size_t> LoggedSteps::discard_of(std::string_view name, std::int64_t step) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return std::nullopt;
  const std::optional<Discard>& wanted = found->second.discard;
  return wanted && step >= wanted->from_step ? std::optional(wanted->number) : std::nullopt;
}

}  // namespace heddle
