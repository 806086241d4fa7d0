#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "comm/wait_policy.h"
#include "os/shared_memory.h"

namespace heddle {

/// Rounds of all-to-all exchange through shared memory: each rank fills its `outbox`, calls `exchange`, and may then
/// read every `inbox` until its next `exchange`. Two slots per rank, used in turn, make one wait per round enough.
class ShmChannel {
 public:
  /// Small enough to stay in cache between writer and reader. Larger messages take several rounds.
  static constexpr std::size_t kSlotBytes = std::size_t{1} << 20;
  static std::size_t bytes_needed(int size);

  ShmChannel(std::shared_ptr<SharedMemory> memory, int rank, int size, WaitPolicy policy);

  [[nodiscard]] std::byte* outbox() const { return slot(rank_, round_ + 1); }
  void exchange();
  [[nodiscard]] const std::byte* inbox(int sender) const { return slot(sender, round_); }

 private:
  struct Progress;
  [[nodiscard]] Progress& progress(int rank) const;
  [[nodiscard]] std::byte* slot(int rank, std::uint32_t round) const;
  void await(int sender) const;

  std::shared_ptr<SharedMemory> memory_;
  int rank_;
  int size_;
  WaitPolicy policy_;
  std::uint32_t round_ = 0;
};

}  // namespace heddle
