#include "device/timeline.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "device/stream.h"

namespace heddle {
namespace {

// A job that only evaluates never takes its timeline.
constexpr std::size_t kMostSpans = 100'000;

std::atomic<bool> is_recording = false;

/// One for the process, as an accelerator's backward pass goes on in another thread.
struct Recorder {
  [[nodiscard]] double now() const {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  /// Returns the phase that ends.
  Phase turn_to(Phase next) {
    const double time = now();
    recorded.totals[static_cast<std::size_t>(current)] += time - std::exchange(since, time);
    return std::exchange(current, next);
  }

  std::mutex mutex;
  c10::Device device = c10::kCPU;
  std::chrono::steady_clock::time_point start;
  Phase current = Phase::kOther;
  double since = 0;
  Timeline recorded;
};

Recorder& recorder() {
  static auto* const kRecorder = new Recorder;  // other threads may use it at exit
  return *kRecorder;
}

void wait_for_device() noexcept {
  try {
    Event(recorder().device).synchronize();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call throws it again
  }
}

}  // namespace

void start_timeline(c10::Device device) {
  const std::scoped_lock lock(recorder().mutex);
  recorder().device = device;
  recorder().start = std::chrono::steady_clock::now();
  recorder().since = 0;
  recorder().recorded = {};
  is_recording = true;
}

void stop_timeline() { is_recording = false; }

Timeline take_timeline() {
  const std::scoped_lock lock(recorder().mutex);
  recorder().turn_to(recorder().current);
  recorder().recorded.now = recorder().since;
  return std::exchange(recorder().recorded, {});
}

TimedPhase::TimedPhase(Phase phase) : phase_(phase) {
  if (!is_recording) return;
  if (phase_ != Phase::kOverlapped) wait_for_device();
  const std::scoped_lock lock(recorder().mutex);
  if (phase_ != Phase::kOverlapped) outer_ = recorder().turn_to(phase_);
  begin_ = recorder().now();
}

TimedPhase::~TimedPhase() {
  if (!begin_) return;
  if (phase_ != Phase::kOverlapped) wait_for_device();
  const std::scoped_lock lock(recorder().mutex);
  Timeline& recorded = recorder().recorded;
  const double end = recorder().now();
  if (recorded.spans.size() < kMostSpans) recorded.spans.push_back({phase_, *begin_, end});
  if (phase_ == Phase::kOverlapped) {
    recorded.totals[static_cast<std::size_t>(phase_)] += end - *begin_;
  } else {
    recorder().turn_to(outer_);
  }
}

}  // namespace heddle
