#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "support/host_device/parts.h"

namespace heddle::testing::host_device {
namespace {

constexpr int kStreamsPerDevice = 5;  // the default one, and a pool that is handed out in turn

std::atomic<std::int64_t> synchronisation_count = 0;
std::atomic<std::int64_t> side_launch_count = 0;
std::array<std::atomic<std::int64_t>, kDeviceCount> context_use_counts = {};
Faults injected;
thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, kDeviceCount> current_ids = {};

class Lane {
 public:
  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    if (pushed_++ == 0) std::thread([this] { run(); }).detach();
    tasks_.push_back(std::move(task));
    has_work_.notify_one();
  }

  [[nodiscard]] std::uint64_t pushed() const { return pushed_; }
  [[nodiscard]] bool has_done(std::uint64_t count) const { return done_ >= count; }
  void wait_until_done(std::uint64_t count) const {
    for (std::uint64_t done = done_; done < count; done = done_) done_.wait(done);
  }

  void rethrow_error() {
    const std::scoped_lock lock(mutex_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  [[noreturn]] void run() {
    at::init_num_threads();
    while (true) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [this] { return !tasks_.empty(); });
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      try {
        std::exchange(task, nullptr)();
      } catch (...) {
        lock.lock();
        if (!error_) error_ = std::current_exception();
      }
      ++done_;
      done_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<std::uint64_t> pushed_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
  std::exception_ptr error_;
};

using Lanes = std::array<Lane, kDeviceCount * kStreamsPerDevice>;

Lanes& lanes() {
  static auto* const kLanes = new Lanes;  // never freed, as their threads never end
  return *kLanes;
}

Lane& lane_of(c10::Stream stream) {
  return lanes().at((resolve_index(stream.device_index()) * kStreamsPerDevice) + stream.id());
}

c10::Stream stream_at(c10::DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, resolve_index(index)}, id);
}

struct Event {
  const Lane* lane;
  std::uint64_t count;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return visible_devices(); }
  [[nodiscard]] c10::Device getDevice() const override { return {kType, current_index}; }
  void setDevice(c10::Device device) const override { current_index = resolve_index(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_index, resolve_index(device.index()))};
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override { return stream_at(device.index(), 0); }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<int> handed_out = 0;
    return stream_at(device.index(), 1 + (handed_out++ % (kStreamsPerDevice - 1)));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_at(stream.device_index(),
                     std::exchange(current_ids.at(resolve_index(stream.device_index())), stream.id()));
  }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return lane_of(stream).has_done(lane_of(stream).pushed());
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronise(stream); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    for (int id = 0; id < kStreamsPerDevice; ++id) synchronise(stream_at(index, id), /*counts=*/id == 0);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {&lane_of(stream), lane_of(stream).pushed()};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    ++context_use_counts[current_index];  // CUDA's guard ends by setting the device that was current
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (queryEvent(event) ||
        (stream.id() == 0 ? injected.default_stream_ignores_events : injected.side_streams_ignore_events))
      return;
    enqueue(stream, [awaited = *static_cast<Event*>(event)] { awaited.lane->wait_until_done(awaited.count); });
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Event*>(event)->lane->has_done(static_cast<Event*>(event)->count);
  }
  void synchronizeEvent(void* event) const override {
    ++synchronisation_count;
    if (event != nullptr) static_cast<Event*>(event)->lane->wait_until_done(static_cast<Event*>(event)->count);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kType)->recordStream(data, stream);
  }
};

}  // namespace

c10::DeviceIndex visible_devices() { return std::getenv("HOSTDEV_VISIBLE_DEVICE") != nullptr ? 1 : kDeviceCount; }

const Faults& faults() { return injected; }

std::int64_t context_uses(int device) { return context_use_counts.at(device); }

void stall(std::chrono::milliseconds time) {
  enqueue(current_stream(), [time] { std::this_thread::sleep_for(time); });
}

c10::DeviceIndex resolve_index(c10::DeviceIndex index) {
  TORCH_CHECK(index < kDeviceCount, "hostdev:", +index, " does not exist; there are ", +kDeviceCount, " devices");
  return index < 0 ? current_index : index;
}

c10::Stream current_stream(c10::DeviceIndex index) { return stream_at(index, current_ids.at(resolve_index(index))); }

void enqueue(c10::Stream stream, std::function<void()> task) { lane_of(stream).push(std::move(task)); }

void launch(c10::Stream stream, std::function<void()> kernel) {
  if (is_capturing()) return at_each_replay([kernel = std::move(kernel)] { launch(current_stream(), kernel); });
  if (stream.id() != 0) ++side_launch_count;
  enqueue(stream, [kernel = std::move(kernel),
                   delay = stream.id() == 0 ? injected.default_stream_delay : injected.side_stream_delay] {
    thread_local std::minstd_rand random(1);
    std::this_thread::sleep_for(delay + std::chrono::microseconds(random() % 64 == 0 ? 300 : 0));
    kernel();
  });
}

void synchronise(c10::Stream stream, bool counts) {
  TORCH_CHECK(!is_capturing(), "hostdev cannot wait for a stream that is capturing");
  if (counts) ++synchronisation_count;
  Lane& lane = lane_of(stream);
  lane.wait_until_done(lane.pushed());
  lane.rethrow_error();
}

bool ignores_events() { return injected.default_stream_ignores_events || injected.side_streams_ignore_events; }

std::int64_t synchronisations() { return synchronisation_count; }

std::int64_t side_stream_launches() { return side_launch_count; }

void finish() {
  for (const Lane& lane : lanes()) lane.wait_until_done(lane.pushed());
}

FaultScope::FaultScope(const Faults& faults) { injected = faults; }

FaultScope::~FaultScope() {
  finish();
  injected = {};
}

void register_streams() { const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard); }

}  // namespace heddle::testing::host_device
