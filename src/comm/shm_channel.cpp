#include "comm/shm_channel.h"

#include <atomic>
#include <thread>

#include "os/platform.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Covers the usual skew between ranks in a small model's step, where waking from a sleep would cost as much again.
constexpr auto kSpinLimit = 500us;

}  // namespace

struct alignas(128) ShmChannel::Progress {
  std::atomic<std::uint32_t> round;
  std::atomic<std::uint32_t> sleepers;
};

std::size_t ShmChannel::bytes_needed(int size) { return size * (sizeof(Progress) + (2 * kSlotBytes)); }

ShmChannel::ShmChannel(std::shared_ptr<SharedMemory> memory, int rank, int size, WaitPolicy policy)
    : memory_(std::move(memory)), rank_(rank), size_(size), policy_(std::move(policy)) {}

ShmChannel::Progress& ShmChannel::progress(int rank) const {
  return reinterpret_cast<Progress*>(memory_->data())[rank];
}

std::byte* ShmChannel::slot(int rank, std::uint32_t round) const {
  return memory_->data() + (size_ * sizeof(Progress)) + (((2 * rank) + (round % 2)) * kSlotBytes);
}

void ShmChannel::exchange() {
  Progress& own = progress(rank_);
  own.round = ++round_;
  if (own.sleepers > 0) platform::wake_all(own.round);
  for (int sender = 0; sender < size_; ++sender) await(sender);
}

void ShmChannel::await(int sender) const {
  Progress& theirs = progress(sender);
  // Ranks are never more than a round apart, so this also holds when the counter wraps.
  const auto is_behind = [&] { return theirs.round == round_ - 1; };
  if (!is_behind()) return;

  const auto start = Clock::now();
  if (policy_.may_spin()) {
    // Yielding keeps the spin harmless when something else does want this core.
    while (is_behind() && Clock::now() - start < kSpinLimit) std::this_thread::yield();
  }
  while (is_behind()) {
    ++theirs.sleepers;
    platform::wait_on(theirs.round, round_ - 1, WaitPolicy::kCheckInterval);
    --theirs.sleepers;
    if (!is_behind()) return;
    try {
      policy_.check(sender, std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start));
    } catch (...) {
      if (is_behind()) throw;  // otherwise it did its part just before it left
    }
  }
}

}  // namespace heddle
