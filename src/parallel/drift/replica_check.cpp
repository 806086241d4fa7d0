#include "parallel/drift/replica_check.h"

#include <ATen/ops/from_blob.h>
#include <heddle/error.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>

#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"
#include "compat/operator_watch.h"
#include "device/stream.h"

namespace heddle {
namespace {

// A prime, so that a loop with several losses in turn has each of them checked.
constexpr std::int64_t kPassesBetweenChecks = 101;
// Enough to see each of those losses once, at the start.
constexpr std::int64_t kPassesSearched = 8;

bool is_check_due(std::int64_t pass, c10::Device device) {
  if (pass <= 2 || pass % kPassesBetweenChecks == 0) return true;
  // A check waits for the device, which costs nothing on the CPU.
  return !has_streams(device) && pass < kPassesBetweenChecks && std::has_single_bit(static_cast<std::uint64_t>(pass));
}

}  // namespace

ReplicaCheck::ReplicaCheck(DataParallel& models, c10::Device device)
    : models_(models),
      data_(*models.mesh().data),
      device_(device),
      gradients_(models.mesh(), device),
      warns_of_parameters_(models.mesh().world->rank() == 0) {}

ReplicaCheck::~ReplicaCheck() {
  try {
    // A short loop without collective calls can end here before the other rank has taken its first step.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (report_gradients(); warns_of_parameters_ && gradients_.awaits_assigned_gradients(); report_gradients()) {
      if (std::chrono::steady_clock::now() > deadline) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only a warning is lost
  }
}

std::int64_t ReplicaCheck::before_backward(const at::Tensor& loss, bool sync, CallSite site) {
  if (data_.size() == 1) return 0;
  const std::scoped_lock lock(mutex_);
  const bool is_due = sync && is_check_due(++synced_passes_, device_);
  if ((++passes_ <= kPassesSearched || is_due) && !lone_tensors_differ_) lone_tensors_.find_in(loss, site);
  return is_due ? synced_passes_ : 0;
}

void ReplicaCheck::after_backward(std::int64_t check) {
  if (check == 0) return;
  synced_passes_ = check;  // in case an exception has put the ranks' counts apart
  compare_weights(Sampling::at(check));
  compare_lone_tensors();
}

void ReplicaCheck::before_step(std::span<const std::shared_ptr<Parameter>> parameters) {
  if (data_.size() == 1) return;
  const std::scoped_lock lock(mutex_);
  gradients_.note_step(parameters, passes_);
  report_gradients();
}

void ReplicaCheck::before_save(CallSite site) {
  if (data_.size() == 1) return;
  data_.agree({"a save, comparing the ranks' weights", site});
  if (models_.sharding().shards_parameters()) require_same_new_data();
  compare_weights({});
  compare_lone_tensors();
}

void ReplicaCheck::compare_weights(Sampling sampling) {
  if (weights_differ_) return;
  Digests digests;
  for (const auto& bucket : models_.live_buckets()) {
    for (const Parameter& parameter : bucket->parameters()) {
      if (is_marked(parameter.tensor)) continue;  // it has no replica, or with `shard_size` one that only steps change
      digests[parameter.name + '#' + std::to_string(parameter.number)] = digest_of(parameter.tensor, sampling);
    }
  }
  const auto difference = compare(digests);
  report_gradients();  // first, because they would be the cause
  if (!difference) return;
  weights_differ_ = true;
  warn_of_parameters(concat(
      "Parameter \"", difference->key.substr(0, difference->key.rfind('#')), "\" differs between ranks 0 and ",
      difference->rank, ", so they no longer train one model. Either forward writes to it, as an Embedding with ",
      "max_norm does, or the loop changes it or its gradient from each rank's own data. Make the same change on every ",
      "rank, or make it inside fabric.with_full_parameters(model, ...), which gives all ranks rank 0's values."));
}

void ReplicaCheck::compare_lone_tensors() {
  if (lone_tensors_differ_) return;
  const auto learnt = lone_tensors_.learnt();
  Digests digests;
  for (const auto& [key, tensor] : learnt) digests[key] = tensor.digest;
  const auto difference = compare(digests);
  if (!difference) return;
  lone_tensors_differ_ = true;
  if (models_.mesh().world->rank() != 0) return;
  notice(concat("The learnable tensor ", learnt.at(difference->key).description, " differs between ranks 0 and ",
                difference->rank, ". It belongs to no set-up model, so its gradient is not averaged. Unless each rank ",
                "should have its own, add it to a module with register_parameter, and pass that to fabric.setup."));
}

void ReplicaCheck::require_same_new_data() {
  std::vector<std::string> names;
  for (const auto& bucket : models_.live_buckets()) {
    for (const Parameter& parameter : bucket->parameters()) {
      if (!is_marked(parameter.tensor)) names.push_back(concat('"', parameter.name, '"'));
    }
  }
  const std::vector<std::string> all = data_.all_gather(join(names));
  const auto other = std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all[0]; });
  if (other == all.end()) return;
  throw UsageError(concat("[save] Rank ", data_.members()[0], " has given new data to the sharded parameters {", all[0],
                          "}, and rank ", data_.members()[other - all.begin()], " to {", *other,
                          "}. Change parameters inside fabric.with_full_parameters(model, [&] { ... })."));
}

std::optional<ReplicaCheck::Difference> ReplicaCheck::compare(const Digests& own) const {
  std::uint64_t print = 0;
  for (const auto& [key, digest] : own) print = mix(print, digest);
  std::vector<std::uint64_t> prints(data_.size());
  data_.all_gather(at::from_blob(prints.data(), {data_.size()}, at::kLong), at::from_blob(&print, {1}, at::kLong));
  const auto other = std::ranges::find_if(prints, [&](std::uint64_t theirs) { return theirs != prints[0]; });
  if (other == prints.end()) return std::nullopt;

  const auto rank = static_cast<int>(other - prints.begin());
  const auto all = data_.all_gather(data_.rank() == 0 || data_.rank() == rank ? encode_json(own) : "");
  const Digests theirs = decode_json<Digests>(all[rank]).value_or(Digests());
  // One rank may already have dropped a model that the other still has.
  for (const auto& [key, digest] : decode_json<Digests>(all[0]).value_or(Digests())) {
    if (theirs.contains(key) && theirs.at(key) != digest) return Difference{key, data_.members()[rank]};
  }
  return std::nullopt;
}

void ReplicaCheck::report_gradients() {
  const std::scoped_lock lock(mutex_);
  const auto name = gradients_.find_difference();
  if (!name) return;
  warn_of_parameters(concat("The gradient of \"", *name, "\" differed between ranks 0 and ", gradients_.other_rank(),
                            " at a step, so they no longer train one model. A gradient that does not come from ",
                            "fabric.backward must be averaged: parameter.mutable_grad() = fabric.all_reduce(gradient, ",
                            "heddle::Reduce::kMean)."));
}

void ReplicaCheck::warn_of_parameters(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(warns_of_parameters_, false)) notice(text);
}

}  // namespace heddle
