#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "comm/comm_context.h"
#include "comm/wait_policy.h"

namespace heddle {

/// Two ways over the same connections.
struct Backends {
  c10::intrusive_ptr<c10d::Backend> exact;
  /// Compresses, if the job asks for it and there is a network to cross.
  c10::intrusive_ptr<c10d::Backend> for_gradients;
};

/// Connects `members[rank]` to the group called `name`.
Backends connect_backends(const CommContext& context, const std::string& name, const std::vector<int>& members,
                          int rank, const WaitPolicy& policy);

}  // namespace heddle
