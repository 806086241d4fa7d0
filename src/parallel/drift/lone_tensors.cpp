#include "parallel/drift/lone_tensors.h"

#include "base/describe.h"
#include "comm/call.h"
#include "compat/autograd_graph.h"
#include "compat/operator_watch.h"
#include "parallel/drift/digest.h"
#include "parallel/parameter.h"

namespace heddle {
namespace {

// Always the same elements, because a tensor is also compared with its own past.
constexpr Sampling kOfLoneTensors = {.elements = 1 << 18};

bool is_lone(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_nested() && !is_marked(tensor) && Parameter::of(tensor) == nullptr;
}

}  // namespace

void LoneTensors::find_in(const at::Tensor& loss, CallSite site) {
  std::erase_if(found_, [](const Found& found) { return !is_lone(found.tensor.lock()); });
  if (!loss.requires_grad()) return;
  TensorSet known;
  for (const Found& found : found_) known.insert(identity_of(found.tensor.lock()));
  for (const GraphLeaf& leaf : leaves_of(loss)) {
    if (is_lone(leaf.tensor) && !known.contains(identity_of(leaf.tensor)))
      found_.push_back({WeakTensor(leaf.tensor), digest_of(leaf.tensor, kOfLoneTensors), site});
  }
}

std::map<std::string, LoneTensors::Learnt> LoneTensors::learnt() const {
  std::map<std::string, Learnt> learnt;
  std::map<std::string, int> namesakes;
  for (const Found& found : found_) {
    const at::Tensor tensor = found.tensor.lock();
    if (!is_lone(tensor)) continue;
    const std::uint64_t digest = digest_of(tensor, kOfLoneTensors);
    if (digest == found.first_digest) continue;
    const std::string form = describe(tensor);
    learnt[concat(form, namesakes[form]++)] = {digest, Call{form + " in the loss", found.site}.text()};
  }
  return learnt;
}

}  // namespace heddle
