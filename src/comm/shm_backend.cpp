#include "comm/shm_backend.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "comm/blocking_backend.h"
#include "comm/combine.h"

namespace heddle {
namespace {

// Up to here, every rank reducing everything in one round beats sharing the work over two.
constexpr std::size_t kOneRoundBytes = std::size_t{32} << 10;
constexpr std::size_t kCacheLine = 64;

/// Up to `length` bytes from `start`; none if that is past the end.
std::span<std::byte> clamped(std::span<std::byte> bytes, std::size_t start, std::size_t length) {
  start = std::min(start, bytes.size());
  return bytes.subspan(start, std::min(length, bytes.size() - start));
}

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

class ShmBackend final : public BlockingBackend {
 public:
  ShmBackend(std::shared_ptr<SharedMemory> memory, int rank, int size, WaitPolicy policy)
      : BlockingBackend(rank, size),
        channel_(std::move(memory), rank, size, std::move(policy)),
        piece_bytes_(ShmChannel::kSlotBytes / size / kCacheLine * kCacheLine),
        sources_(size) {}

  const std::string getBackendName() const override { return "heddle_shm"; }  // NOLINT(*-const-return-type)

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    channel_.exchange();
    return finished();
  }

  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    const auto data = bytes_of(tensors.at(0));
    const int root = static_cast<int>(options.rootRank);
    for (std::size_t start = 0; start < data.size(); start += ShmChannel::kSlotBytes) {
      const auto part = clamped(data, start, ShmChannel::kSlotBytes);
      if (rank_ == root) copy_bytes(channel_.outbox(), part.data(), part.size());
      channel_.exchange();
      if (rank_ != root) copy_bytes(part.data(), channel_.inbox(root), part.size());
    }
    return finished();
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    const auto own = bytes_of(input);
    const auto all = bytes_of(output);
    TORCH_CHECK(all.size() == own.size() * size_, "all-gather needs an output of one input per rank.");
    for (std::size_t start = 0; start < own.size(); start += ShmChannel::kSlotBytes) {
      const auto part = clamped(own, start, ShmChannel::kSlotBytes);
      copy_bytes(channel_.outbox(), part.data(), part.size());
      channel_.exchange();
      for (int sender = 0; sender < size_; ++sender) {
        copy_bytes(&all[(sender * own.size()) + start], sender == rank_ ? part.data() : channel_.inbox(sender),
                   part.size());
      }
    }
    return finished();
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    const auto own = bytes_of(output);
    const auto all = bytes_of(input);
    TORCH_CHECK(all.size() == own.size() * size_, "reduce-scatter needs an input of one output per rank.");
    for (std::size_t start = 0; start < own.size(); start += piece_bytes_) {
      const auto piece = [&](int rank) {
        return clamped(all.subspan(rank * own.size(), own.size()), start, piece_bytes_);
      };
      reduce_own_piece(piece, &own[start], input.scalar_type(), reduction_of(options.reduceOp));
    }
    return finished();
  }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    const auto data = bytes_of(tensors.at(0));
    const c10::ScalarType dtype = tensors[0].scalar_type();
    const Reduce op = reduction_of(options.reduceOp);
    if (data.size() <= kOneRoundBytes) {
      reduce_everywhere(data, dtype, op);
    } else {
      for (std::size_t start = 0; start < data.size(); start += piece_bytes_ * size_) {
        reduce_and_share(clamped(data, start, piece_bytes_ * size_), dtype, op);
      }
    }
    return finished();
  }

 private:
  void reduce_everywhere(std::span<std::byte> data, c10::ScalarType dtype, Reduce op) {
    copy_bytes(channel_.outbox(), data.data(), data.size());
    channel_.exchange();
    for (int sender = 0; sender < size_; ++sender) sources_[sender] = channel_.inbox(sender);
    combine(sources_, data.data(), data.size() / c10::elementSize(dtype), dtype, op);
  }

  void reduce_and_share(std::span<std::byte> data, c10::ScalarType dtype, Reduce op) {
    const std::size_t length = ((data.size() - 1) / (size_ * kCacheLine) + 1) * kCacheLine;
    const auto piece = [&](int rank) { return clamped(data, rank * length, length); };
    reduce_own_piece(piece, piece(rank_).data(), dtype, op);
    copy_bytes(channel_.outbox(), piece(rank_).data(), piece(rank_).size());
    channel_.exchange();
    for (int sender = 0; sender < size_; ++sender) {
      if (sender != rank_) copy_bytes(piece(sender).data(), channel_.inbox(sender), piece(sender).size());
    }
  }

  /// Sends `piece(r)` to each rank r, and reduces what this rank receives into `result`.
  template <class Piece>
  void reduce_own_piece(const Piece& piece, std::byte* result, c10::ScalarType dtype, Reduce op) {
    for (int receiver = 0; receiver < size_; ++receiver) {
      if (receiver == rank_) continue;
      copy_bytes(channel_.outbox() + (receiver * piece_bytes_), piece(receiver).data(), piece(receiver).size());
    }
    channel_.exchange();
    for (int sender = 0; sender < size_; ++sender) {
      sources_[sender] = sender == rank_ ? piece(rank_).data() : channel_.inbox(sender) + (rank_ * piece_bytes_);
    }
    combine(sources_, result, piece(rank_).size() / c10::elementSize(dtype), dtype, op);
  }

  ShmChannel channel_;
  std::size_t piece_bytes_;
  std::vector<const std::byte*> sources_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_shm_backend(std::shared_ptr<SharedMemory> memory, int rank, int size,
                                                   WaitPolicy policy) {
  return c10::make_intrusive<ShmBackend>(std::move(memory), rank, size, std::move(policy));
}

}  // namespace heddle
