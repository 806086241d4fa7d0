#include "checkpoint/whole_tensors.h"

#include <ATen/ops/zeros.h>

#include "comm/messages.h"

namespace heddle::checkpoint {
namespace {

/// Of 8 bytes, and an even number, so that any dtype can start after them.
std::int64_t words_for(const LocalShard& shard) {
  return static_cast<std::int64_t>(((elements_of(shard.shape) * c10::elementSize(shard.dtype) / 16) + 1) * 2);
}

Load load_of_shard(const LocalShard* shard) {
  const int axes = (shard->sharded ? 1 : 0) | (shard->divided ? 2 : 0);
  return {static_cast<std::size_t>(words_for(*shard)) * 8, axes != 0 ? std::optional(axes) : std::nullopt};
}

}  // namespace

void require_cut_for(const Mesh& mesh, const LocalShard& shard, const Call& call) {
  const auto differ = [](const Group& a, const Group& b) { return a.rank() != b.rank() || a.size() != b.size(); };
  if ((shard.sharded && shard.mesh != nullptr && differ(*shard.mesh->shard, *mesh.shard)) ||
      (shard.divided && shard.mesh != nullptr && differ(*shard.mesh->tensor, *mesh.tensor))) {
    throw UsageError(concat("[", call.what, "] The model is one rank's share from another job. Within that job, copy ",
                            "it into a plain model with copy_weights, and use that."));
  }
}

WholeTensors::WholeTensors(const Mesh& mesh, std::vector<const LocalShard*> shards, Call call)
    : mesh_(mesh),
      shards_(std::move(shards)),
      call_(std::move(call)),
      messages_(cut_into_messages(shards_, mesh.world->message_bytes(), load_of_shard)) {
  for (const LocalShard* shard : shards_) require_cut_for(mesh, *shard, call_);
}

at::Tensor WholeTensors::next() {
  if (arrived_.empty()) {
    gather(messages_.at(next_message_));
    ++next_message_;  // not before: a rank that ran out of memory must try the same one again
  }
  at::Tensor whole = std::move(arrived_.front());
  arrived_.pop_front();
  return whole;
}

void WholeTensors::gather(std::span<const LocalShard* const> message) {
  const LocalShard& first = *message.front();
  if (!first.sharded && !first.divided && !first.parts.empty()) return arrived_.push_back(first.parts.front().values);
  // Each byte is zero on all ranks but one, so a sum of integers moves any dtype unchanged.
  std::int64_t total = 0;
  for (const LocalShard* shard : message) total += words_for(*shard);
  const at::Tensor words = at::zeros({total}, at::device(mesh_.world->bulk_device()).dtype(at::kLong));
  std::deque<at::Tensor> wholes;
  std::int64_t start = 0;
  for (const LocalShard* shard : message) {
    const auto elements = static_cast<std::int64_t>(elements_of(shard->shape));
    const at::Tensor own_words = words.narrow(0, start, words_for(*shard));
    const at::Tensor& whole =
        wholes.emplace_back(own_words.view(shard->dtype).narrow(0, 0, elements).view(shard->shape));
    for (const Part& part : shard->parts) box_in(whole, part).copy_(part.values);
    start += own_words.numel();
  }
  const auto sum_over = [&](Group& group) {
    group.agree({concat(call_.what, ", message ", next_message_), call_.site});
    group.all_reduce(words, Reduce::kSum);
  };
  if (first.sharded) sum_over(*mesh_.shard);
  if (first.divided) sum_over(*mesh_.tensor);
  arrived_ = std::move(wholes);
}

}  // namespace heddle::checkpoint
