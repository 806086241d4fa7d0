#include "state/rank_zero_file.h"

#include "checkpoint/all_ranks.h"
#include "checkpoint/whole_tensors.h"

namespace heddle {

void write_on_rank_zero(detail::Runtime& job, const std::filesystem::path& path, std::span<const NamedShard> shards,
                        const Call& call, const std::function<void(const checkpoint::TensorValues&)>& write) {
  job.verdict.settle();
  job.replicas.before_save(call.site);
  std::vector<const checkpoint::LocalShard*> in_order;
  in_order.reserve(shards.size());
  for (const auto& [name, shard] : shards) in_order.push_back(&shard);
  checkpoint::WholeTensors wholes(job.mesh, std::move(in_order), call);
  std::exception_ptr failure;
  try {
    const bool writes = job.mesh.world->rank() == 0;
    const auto checked_values = [&, replaces = writes && std::filesystem::exists(path)](std::size_t index) {
      at::Tensor values = checkpoint::packed(wholes.next());
      const auto& [name, shard] = shards[index];
      if (replaces && !passes_check(checkpoint::bytes_of(values), values.scalar_type(), shard.value_check)) {
        throw CheckpointError(
            concat("\"", name, "\" holds an infinity or a NaN, so ", path.string(), " was not replaced."));
      }
      return values;
    };
    if (writes) write(checked_values);
  } catch (const CommunicationError&) {
    throw;
  } catch (...) {
    failure = std::current_exception();
  }
  while (wholes.has_more()) wholes.next();  // the other ranks, and a rank 0 that failed
  checkpoint::run_on_all_ranks(*job.mesh.world, call, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace heddle
