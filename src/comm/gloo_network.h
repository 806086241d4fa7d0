#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/wait_policy.h"

namespace heddle {

/// Gloo, on ports that the system picks, with waits that can be given up.
class GlooNetwork {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Start = std::function<c10::intrusive_ptr<c10d::Work>(c10d::Backend&, Tensors&)>;

  struct Route {
    /// Used if given.
    std::string interface;
    std::string address;
  };

  GlooNetwork(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const Route& route,
              std::chrono::milliseconds timeout, WaitPolicy policy);

  /// Starts an operation and waits for it. `start` must give Gloo only the aliases of `tensors` that it is passed.
  /// Throws what the policy throws, or a `NetworkError`. An operation that was given up goes on, so `tensors` must own
  /// their memory and have no other use.
  void run(const Tensors& tensors, const Start& start);

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
  WaitPolicy policy_;
};

}  // namespace heddle
