#include "parallel/drift/gradient_witness.h"

#include <algorithm>
#include <bit>

#include "base/json.h"
#include "base/text.h"
#include "cluster/job_board.h"
#include "compat/operator_watch.h"
#include "device/stream.h"

namespace heddle {

GradientWitness::GradientWitness(const Mesh& mesh, c10::Device device)
    : data_(mesh.data),
      device_(device),
      takes_part_(data_->size() > 1 && mesh.tensor->rank() == 0 &&
                  (data_->rank() == 0 || data_->rank() == data_->size() - 1)) {}

void GradientWitness::note_step(std::span<const std::shared_ptr<Parameter>> parameters, std::int64_t passes) {
  if (!takes_part_ || parameters.empty()) return;
  Counts& counts = counts_[{parameters.front()->number, parameters.size()}];
  const bool follows_backward = std::exchange(counts.passes_at_last_step, passes) != passes;
  ++counts.steps;
  // A loop may turn to assigning gradients at any step, so those steps have a count of their own.
  const std::int64_t count = follows_backward ? counts.steps : ++counts.steps_without_backward;
  constexpr std::int64_t kFirstWorthAWait = 128;
  const bool would_stall = has_streams(device_) && count > 2 && count < kFirstWorthAWait;
  if (!std::has_single_bit(static_cast<std::uint64_t>(count)) || would_stall) return;
  if (!data_->context().board->bulletins().has_room_to_spare()) return;
  const std::string key = concat(data_->name(), "/gradients/", parameters.front()->number, "/", parameters.size(), "/",
                                 counts.steps, "/", count);
  testify(parameters, {key, follows_backward}, Sampling::at(count));
}

void GradientWitness::testify(std::span<const std::shared_ptr<Parameter>> parameters, Pending step, Sampling sampling) {
  for (const auto& parameter : parameters) {
    const at::Tensor& gradient = parameter->tensor.grad();
    const bool is_whole = gradient.defined() && !is_marked(gradient);
    step.names.push_back(parameter->name);
    step.digests.push_back(is_whole ? static_cast<std::int64_t>(digest_of(gradient, sampling)) : 0);
  }
  if (data_->rank() == 0) return pending_.push_back(std::move(step));
  data_->context().board->bulletins().post(step.key, encode_json(step.digests), Bulletins::Reach::kAllHosts);
}

std::optional<std::string> GradientWitness::find_difference() {
  std::optional<std::string> name;
  std::erase_if(pending_, [&](const Pending& step) {
    const auto posted = data_->context().board->bulletins().find(step.key);
    if (!posted) return false;
    const auto theirs = decode_json<std::vector<std::int64_t>>(*posted).value_or(step.digests);
    const auto first = std::ranges::mismatch(step.digests, theirs).in1;
    if (!name && first != step.digests.end()) name = step.names[first - step.digests.begin()];
    return true;
  });
  return name;
}

bool GradientWitness::awaits_assigned_gradients() const {
  return !std::ranges::all_of(pending_, &Pending::follows_backward) &&
         !data_->context().board->why_not_coming(other_rank());
}

}  // namespace heddle
