#include "graph/capture.h"

#include <algorithm>

namespace heddle::graph {

Capture::Capture(const at::Tensor& first_seen)
    : storage_(first_seen.storage()),
      bytes_(first_seen.storage().nbytes()),
      origin_(origin_of(first_seen)),
      layout_(Layout::of(first_seen, origin_)) {}

void Capture::add_holder(const at::Tensor& tensor) {
  holders_.push_back({WeakTensor(tensor), Layout::of(tensor, origin_), tensor.requires_grad()});
}

bool Capture::is_unchanged(const Holder& holder, const at::Tensor& tensor) const {
  return holder.layout.fits(tensor) && storage_.refers_to(tensor.storage()) &&
         origin_of(tensor) == origin_ + holder.layout.offset;
}

bool Capture::settle_holders() {
  std::erase_if(holders_, [](const Holder& holder) { return !holder.tensor.lock().defined(); });
  const c10::Storage storage = storage_.lock();
  bool has_moved = false;
  for (Holder& holder : holders_) {
    const at::Tensor tensor = holder.tensor.lock();
    holder.requires_grad = tensor.requires_grad();
    if (is_unchanged(holder, tensor)) continue;
    tensor.set_data(holder.layout.tensor_on(storage, origin_));
    has_moved = true;
  }
  return has_moved;
}

at::Tensor Capture::find(bool only_for_address) const {
  at::Tensor found;
  for (const Holder& holder : holders_) {
    at::Tensor tensor = holder.tensor.lock();
    if (!is_unchanged(holder, tensor) || tensor.requires_grad() != holder.requires_grad) return {};
    if (only_for_address && holder.layout.offset == 0) found = std::move(tensor);
  }
  if (found.defined()) return found.storage().nbytes() < bytes_ ? at::Tensor() : std::move(found);
  c10::Storage storage = storage_.lock();
  return !storage || storage.nbytes() < bytes_ ? at::Tensor() : layout_.tensor_on(std::move(storage), origin_);
}

void Capture::bump_versions() const {
  for (const Holder& holder : holders_) {
    if (const at::Tensor tensor = holder.tensor.lock(); tensor.defined() && !tensor.is_inference())
      bump_version(tensor);
  }
}

}  // namespace heddle::graph
