#include "device/timeline.h"

#include <utility>

#include "device/stream.h"

namespace heddle {
namespace {

// A job that only evaluates never takes its recording.
constexpr std::size_t kMostSpans = 100'000;

}  // namespace

double Timeline::now() const {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start_).count();
}

Phase Timeline::turn_to(Phase next) {
  const double time = now();
  recorded_.totals[static_cast<std::size_t>(current_)] += time - std::exchange(since_, time);
  return std::exchange(current_, next);
}

void Timeline::wait_for_device() const noexcept {
  try {
    Event(device_).synchronize();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call throws it again
  }
}

void Timeline::restart() {
  const std::scoped_lock lock(mutex_);
  start_ = std::chrono::steady_clock::now();
  since_ = 0;
  recorded_ = {};
}

Timeline::Recording Timeline::take() {
  const std::scoped_lock lock(mutex_);
  turn_to(current_);
  recorded_.now = since_;
  return std::exchange(recorded_, {});
}

TimedPhase::TimedPhase(Timeline* timeline, Phase phase) : timeline_(timeline), phase_(phase) {
  if (timeline == nullptr) return;
  if (phase != Phase::kOverlapped) timeline->wait_for_device();
  const std::scoped_lock lock(timeline->mutex_);
  if (phase != Phase::kOverlapped) outer_ = timeline->turn_to(phase);
  begin_ = timeline->now();
}

TimedPhase::~TimedPhase() {
  if (timeline_ == nullptr) return;
  if (phase_ != Phase::kOverlapped) timeline_->wait_for_device();
  const std::scoped_lock lock(timeline_->mutex_);
  Timeline::Recording& recorded = timeline_->recorded_;
  const double end = timeline_->now();
  if (recorded.spans.size() < kMostSpans) recorded.spans.push_back({phase_, begin_, end});
  if (phase_ == Phase::kOverlapped) {
    recorded.totals[static_cast<std::size_t>(phase_)] += end - begin_;
  } else {
    timeline_->turn_to(outer_);
  }
}

}  // namespace heddle
