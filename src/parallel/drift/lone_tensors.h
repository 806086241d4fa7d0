#pragma once

#include <heddle/call_site.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "compat/tensor.h"

namespace heddle {

/// The tensors that get gradients from `fabric.backward` but belong to no set-up model. Most are inputs, which are gone
/// or unchanged a step later. One that stays and changes is being learnt.
class LoneTensors {
 public:
  struct Learnt {
    std::uint64_t digest;
    /// "Float[3] in the loss at train.cpp:57"
    std::string description;
  };

  void find_in(const at::Tensor& loss, CallSite site);
  /// Those that have changed since they were found, under keys that are the same on every rank.
  [[nodiscard]] std::map<std::string, Learnt> learnt() const;

 private:
  struct Found {
    WeakTensor tensor;
    std::uint64_t first_digest;
    CallSite site;
  };

  std::vector<Found> found_;
};

}  // namespace heddle
