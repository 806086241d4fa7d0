#include "parallel/sharding/marked_storage.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <heddle/keep_gathered.h>
#include <torch/autograd.h>

#include <mutex>

#include "compat/dispatch.h"
#include "compat/operator_watch.h"
#include "compat/operators.h"
#include "compat/released_storage.h"
#include "compat/tensor.h"

namespace heddle {
namespace {

struct Registry {
  std::mutex mutex;
  ska::flat_hash_map<const c10::StorageImpl*, MarkedStorage*> storages;
};

Registry& registry() {
  static auto* const kRegistry = new Registry();  // never freed: a model in a static variable may outlive it
  return *kRegistry;
}

MarkedStorage* find_marked(const c10::StorageImpl* storage) {
  const std::scoped_lock lock(registry().mutex);
  const auto entry = registry().storages.find(storage);
  return entry == registry().storages.end() ? nullptr : entry->second;
}

MarkedStorage* find_marked(const at::Tensor& tensor) {
  return is_marked(tensor) ? find_marked(storage_of(tensor)) : nullptr;
}

void report_address_taken(c10::StorageImpl* storage) { find_marked(storage)->on_address_taken(); }

/// Autocast's cast of a weight, as a tensor on the storage that gathers it in that dtype.
struct CastWithoutCopy : torch::autograd::Function<CastWithoutCopy> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& weight,
                            MarkedStorage* cast) {
    at::Tensor result = cast->tensor(weight.sizes(), weight.strides(), weight.storage_offset());
    // Unlike a copy it follows the weight, so a graph that saved it must notice a step.
    if (!result.is_inference()) share_version(result, weight);
    return result;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0], {}};  // the engine converts it to the weight's dtype
  }
};

thread_local bool autocast_is_casting = false;

/// Lets the storage carry out `zero_` or autocast's cast itself. False if the operator must run after all.
bool run_without_values(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool casts = autocast_is_casting && is_to_copy(op.schema());
  if (!casts && !is_zero_in_place(op.schema())) return false;
  const auto arguments = arguments_of(op, stack);
  const at::Tensor self = arguments[0].toTensor();
  MarkedStorage* storage = find_marked(self);
  if (storage == nullptr) return false;
  if (!casts) return storage->zero(self);  // its argument stays on the stack as its result

  MarkedStorage* cast = arguments[1].isNone() ? nullptr : storage->cast_to(arguments[1].toScalarType());
  if (cast == nullptr) return false;
  return_from(op, stack, CastWithoutCopy::apply(self, cast));
  return true;
}

void run_on_marked_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (needs_no_values(op.schema())) return redispatch_below(kInterceptKey, op, keys, stack);
  if (run_without_values(op, stack)) return;

  c10::SmallVector<MarkedStorage*, 4> in_use;
  // Autocast will cast the arguments and call the operator again, and only then is it known which dtype is needed.
  const bool goes_to_autocast = reaches_autocast(keys);
  const auto finish = c10::make_scope_exit([&, was = std::exchange(autocast_is_casting, goes_to_autocast)] {
    autocast_is_casting = was;
    for (MarkedStorage* storage : in_use) storage->end_use();
  });
  const auto arguments = arguments_of(op, stack);
  for (std::size_t i = 0; i < arguments.size() && !goes_to_autocast; ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (MarkedStorage* storage = find_marked(tensor)) {
        storage->begin_use(tensor, is_written(op.schema().arguments()[i]));
        in_use.push_back(storage);
      }
    });
  }
  redispatch_below(kInterceptKey, op, keys, stack);
}

}  // namespace

MarkedStorage::MarkedStorage(std::int64_t elements, at::TensorOptions options, std::string released_message)
    : options_(options),
      released_message_(std::move(released_message)),
      storage_(c10::Storage::use_byte_size_t(), elements * options.dtype().itemsize(),
               c10::DataPtr(nullptr, options.device())) {
  release();
  handle_marked_tensors(&run_on_marked_tensors);
  const std::scoped_lock lock(registry().mutex);
  registry().storages[storage_of(storage_)] = this;
}

MarkedStorage::~MarkedStorage() {
  release();
  const std::scoped_lock lock(registry().mutex);
  registry().storages.erase(storage_of(storage_));
}

at::Tensor MarkedStorage::tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::int64_t offset) const {
  return make_marked_tensor(storage_, options_, sizes, strides, offset);
}

bool MarkedStorage::holds(const at::Tensor& tensor) const { return storage_of(tensor) == storage_of(storage_); }

void MarkedStorage::fill(const at::Tensor& donor) const { refill_storage(*storage_of(storage_), donor); }

void MarkedStorage::release() const { release_storage(*storage_of(storage_), released_message_); }

void MarkedStorage::point_at(void* decoy) const { point_storage_at(*storage_of(storage_), decoy); }

void MarkedStorage::set_watched(bool watched) const {
  watch_address(*storage_of(storage_), watched ? &report_address_taken : nullptr);
}

void keep_gathered(const at::Tensor& weight) {
  if (MarkedStorage* storage = find_marked(weight)) storage->keep(weight);
}

}  // namespace heddle
