#include "state/job_state.h"

#include <heddle/state.h>

#include "base/hash.h"
#include "checkpoint/format/checksum.h"
#include "compat/generators.h"

namespace heddle::detail {
namespace {

void transfer_generator(Archive& archive, c10::Device device, int data_rank, bool same_ranks) {
  const std::string key = "/random/" + c10::DeviceTypeName(device.type(), /*lower_case=*/true);
  if (!is_saving(archive) && archive.find_tensor(key) == nullptr) return;  // saved on another kind of device
  at::Generator generator = default_generator(device);
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  if (!archive.tensor(key, checkpoint::whole_shard(state)) || !is_assigning(archive)) return;
  if (same_ranks || data_rank == 0) return generator.set_state(state);
  generator.set_current_seed(mix(checkpoint::checksum_of(checkpoint::bytes_of(state)), data_rank));
}

void transfer_log(Archive& archive, Runtime& job) {
  if (!is_saving(archive) && !archive.has_value("/log/run")) return;
  transfer(archive, "/log/steps", job.steps);
  std::string run = job.journal.run_id();
  transfer(archive, "/log/run", run);
  if (is_assigning(archive)) job.journal.resume(run);
}

}  // namespace

void transfer_job_state(Archive& archive, Runtime& job, bool same_ranks) {
  transfer_generator(archive, at::kCPU, job.mesh.data->rank(), same_ranks);
  if (!job.device.is_cpu()) transfer_generator(archive, job.device, job.mesh.data->rank(), same_ranks);
  transfer(archive, "/random/loaders", job.data_order.seed);
  transfer_log(archive, job);
  LossScaler* scaler = job.verdict.scaler();
  if (scaler != nullptr && (is_saving(archive) || archive.has_value("/loss_scale/scale"))) {
    LossScaler::Progress progress = scaler->progress();
    State state{{"tolerated", progress.tolerated},
                {"clean_steps", progress.clean_steps},
                {"overflows_in_a_row", progress.overflows_in_a_row},
                {"overflowed", progress.overflowed}};
    // A scale that the options fix stays as they say.
    double unused = progress.scale;
    state.add("scale", job.config.loss_scaling.dynamic ? progress.scale : unused);
    transfer_state(archive, "/loss_scale", state);
    if (is_assigning(archive)) scaler->restore(progress);
  }
}

}  // namespace heddle::detail
