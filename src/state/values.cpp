// The keys of a State, and its numbers, strings and tensors.

#include <c10/core/InferenceMode.h>
#include <heddle/state.h>

#include <algorithm>
#include <iterator>

#include "compat/tensor.h"
#include "state/archive.h"
#include "state/parameter_shard.h"

namespace heddle {

State::State(std::initializer_list<Entry> entries) {
  entries_.reserve(entries.size());
  for (const Entry& entry : entries) add(entry);
}

State& State::add(Entry entry) {
  if (entry.name_.empty() || entry.name_.find('/') != std::string::npos) {
    throw UsageError(concat("[State] The name \"", entry.name_,
                            "\" must not be empty or hold a '/'. To group names, nest a State."));
  }
  // Each element of a container may make a small State at every save, so only a large one pays for a set.
  constexpr std::size_t kMostSearched = 32;
  if (entries_.size() == kMostSearched) std::ranges::transform(entries_, std::inserter(names_, names_.end()), name_of);
  const bool is_new = names_.empty() ? std::ranges::count(entries_, entry.name_, &Entry::name_) == 0
                                     : names_.insert(entry.name_).second;
  if (!is_new) throw UsageError(concat("[State] The name \"", entry.name_, "\" is there twice."));
  entries_.push_back(std::move(entry));
  return *this;
}

std::vector<std::string> detail::names_in(const State& state) {
  std::vector<std::string> names(state.entries_.size());
  std::ranges::transform(state.entries_, names.begin(), State::name_of);
  return names;
}

void State::transfer(detail::Archive& archive, const std::string& key) const {
  for (const Entry& entry : entries_) entry.transfer_(archive, key.empty() ? entry.name_ : key + '/' + entry.name_);
}

namespace detail {
namespace {

using checkpoint::StoredTensor;

/// For a variable that takes the saved shape. It stays empty while the load only checks.
at::Tensor load_new_tensor(Archive& archive, const std::string& key, const StoredTensor& stored,
                           const at::TensorOptions& options) {
  const c10::InferenceMode ordinary_tensor(false);
  const at::Tensor fresh = is_assigning(archive) ? at::empty(stored.shape, options) : at::Tensor();
  const checkpoint::LocalShard without_parts{options.dtype().toScalarType(), stored.shape, {}};
  return archive.tensor(key, fresh.defined() ? checkpoint::whole_shard(fresh) : without_parts) ? fresh : at::Tensor();
}

}  // namespace

bool is_saving(const Archive& archive) { return archive.mode == Archive::Mode::kSave; }

bool is_assigning(const Archive& archive) { return archive.mode == Archive::Mode::kAssign; }

void note_misfit(Archive& archive, const std::string& key, const std::string& difference) {
  archive.note_misfit(key, difference);
}

void throw_cannot_assign(const std::string& key) {
  throw UsageError(concat("[load] \"", key, "\" is bound to a const variable, which cannot be loaded."));
}

void transfer_state(Archive& archive, const std::string& key, const State& state) { state.transfer(archive, key); }

bool exchange_scalar(Archive& archive, const std::string& key, Scalar& value) {
  return archive.scalar(key, value, /*shared=*/false);
}

bool exchange_count(Archive& archive, const std::string& key, std::size_t& count) {
  std::size_t saved = count;
  if (!exchange_plain(archive, key, saved)) return false;
  if (!is_saving(archive) && saved > archive.key_count()) {
    archive.note_misfit(key, concat("the file does not hold a container of ", saved, " elements"));
    return false;
  }
  count = saved;
  return true;
}

bool exchange_numbers(Archive& archive, const std::string& key, at::Tensor& numbers) {
  const StoredTensor* stored = archive.find_tensor(key);
  if (stored == nullptr || stored->shape.size() != 1) return archive.tensor(key, checkpoint::whole_shard(numbers));
  numbers = load_new_tensor(archive, key, *stored, numbers.options());
  return numbers.defined();
}

void transfer_partial_sum(Archive& archive, const std::string& key, PartialSum& part) {
  double saved = part.value;
  if (!exchange_plain(archive, key, saved) || is_saving(archive)) return;
  const double given = archive.partial_sums.try_emplace(key, saved).first->second;
  if (is_assigning(archive)) part.value = given;
}

void transfer_tensor(Archive& archive, const std::string& key, at::Tensor& tensor) {
  const StoredTensor* stored = archive.find_tensor(key);
  if (tensor.defined() && tensor.layout() != at::kStrided)
    return archive.note_misfit(key, "it is sparse. Keep its to_dense()");
  if (stored == nullptr && (!tensor.defined() || archive.has_value(key))) {
    std::string marker = "undefined";
    if (!exchange_plain(archive, key, marker)) return;
    if (marker != "undefined") return archive.note_misfit(key, "it was not saved as a tensor");
    if (is_assigning(archive)) tensor = at::Tensor();
    return;
  }
  // Otherwise in place, for the sake of whoever else holds the tensor.
  const bool is_plain =
      !tensor.defined() || (Parameter::of(tensor) == nullptr && !(tensor.is_leaf() && tensor.requires_grad()));
  if (stored != nullptr && is_plain &&
      (!tensor.defined() || tensor.numel() == 0 || (is_assigning(archive) && archive.is_contested(tensor)))) {
    const auto as_saved = at::TensorOptions(checkpoint::scalar_type_of(*stored->dtype))
                              .device(stored->was_on_accelerator ? archive.device : at::kCPU);
    const bool keeps_type = tensor.defined() && tensor.numel() > 0;
    if (keeps_type && tensor.sizes() != c10::IntArrayRef(stored->shape)) return;  // the check has noted it
    const at::Tensor fresh = load_new_tensor(archive, key, *stored, keeps_type ? tensor.options() : as_saved);
    if (fresh.defined()) tensor = fresh;
    return;
  }
  if (archive.tensor(key, shard_of(tensor)) && is_assigning(archive) && !tensor.is_inference()) {
    bump_version(tensor);
  }
}

}  // namespace detail
}  // namespace heddle
