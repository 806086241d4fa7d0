#include "comm/device_watch.h"

#include <algorithm>

#include "base/text.h"
#include "cluster/waits.h"
#include "device/selection.h"

namespace heddle {

DeviceWatch::DeviceWatch(JobBoard& board, c10::Device device)
    : board_(board), device_(device), thread_([this] { run(); }) {}

DeviceWatch::~DeviceWatch() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  closing_.notify_one();
  thread_.join();
}

void DeviceWatch::add(const Call& call) {
  std::optional<Queued> queued({Event(device_), call});
  const std::scoped_lock lock(mutex_);
  newest_.swap(queued);
}

void DeviceWatch::run() try {
  using namespace std::chrono_literals;
  constexpr auto kTick = 200ms;
  adopt_device(device_);
  // A host's ranks look in turn, so that one speaks for all.
  const std::vector<int>& neighbours = board_.local_ranks();
  const auto head_start = 2 * kTick * (std::ranges::find(neighbours, board_.own_rank()) - neighbours.begin());
  std::optional<Queued> watched;
  std::chrono::milliseconds waited{};  // in ticks, so that a suspension does not count
  bool has_warned = false;
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, kTick, [this] { return is_closing_; })) {
    waited += kTick;
    if (!watched || watched->end.has_passed()) {
      watched = std::exchange(newest_, std::nullopt);
      waited = {};
      has_warned = false;
    } else if (board_.watchdog() > 0s && waited >= board_.watchdog() + head_start && !std::exchange(has_warned, true)) {
      warn(watched->call);
    }
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the program's next use of the device throws it too
}

void DeviceWatch::warn(const Call& call) const {
  if (is_waiting(board_, board_.own_rank())) return;  // that wait gives its own warning
  const std::string key = concat("stalled/", call.text());
  if (board_.bulletins().find(key)) return;
  board_.bulletins().post(key, "", Bulletins::Reach::kThisHost);
  notice(concat("Still waiting for the device of ", board_.name_of(board_.own_rank()), " after ",
                board_.watchdog().count(), " s. It has not finished ", call.text(),
                ": another rank is late, a link is cut, or a kernel is stuck.", list_waits(board_)));
}

}  // namespace heddle
