#include "comm/gloo_network.h"

#include <heddle/error.h>

#include <ATen/ops/from_blob.h>
#include <algorithm>
#include <csignal>
#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/exception_text.h"

namespace heddle {
namespace {

/// Gloo's threads write to sockets without MSG_NOSIGNAL, so a peer that has left would kill this rank. Threads that
/// start during this object's life inherit a mask that makes it an error instead.
class BrokenPipesBlocked {
 public:
  BrokenPipesBlocked() {
    sigemptyset(&broken_pipe_);
    sigaddset(&broken_pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe_, &before_);
  }
  ~BrokenPipesBlocked() {
    sigset_t pending;
    int taken = 0;
    if (sigpending(&pending) == 0 && sigismember(&pending, SIGPIPE) == 1) sigwait(&broken_pipe_, &taken);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
  BrokenPipesBlocked(const BrokenPipesBlocked&) = delete;
  BrokenPipesBlocked& operator=(const BrokenPipesBlocked&) = delete;

 private:
  sigset_t broken_pipe_{};
  sigset_t before_{};
};

}  // namespace

GlooNetwork::GlooNetwork(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const Route& route,
                         std::chrono::milliseconds timeout, WaitPolicy policy)
    : policy_(std::move(policy)) {
  using Gloo = c10d::ProcessGroupGloo;
  // The policy has the real limit: it can name the late rank, and does not count a suspension.
  auto options =
      Gloo::Options::create(std::min<std::chrono::milliseconds>(timeout + std::chrono::days(7), std::chrono::days(24)));
  options->threads = 1;  // a group has one collective under way at a time
  try {
    const BrokenPipesBlocked in_gloos_threads;
    options->devices.push_back(route.interface.empty() ? Gloo::createDeviceForHostname(route.address)
                                                       : Gloo::createDeviceForInterface(route.interface));
    gloo_ = c10::make_intrusive<Gloo>(store, rank, size, options);
  } catch (const Error&) {
    throw;
  } catch (...) {
    throw NetworkError(text_of(std::current_exception()));
  }
}

void GlooNetwork::run(const Tensors& tensors, const Start& start) {
  // Gloo's thread drops its references a moment after it has announced the result. If they owned the memory, it would
  // be freed at some later time, and fabric.memory() would vary from run to run. So Gloo gets aliases that own nothing.
  Tensors aliases;
  for (const at::Tensor& tensor : tensors) {
    aliases.push_back(at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options()));
  }
  const auto began = std::chrono::steady_clock::now();
  const c10::intrusive_ptr<c10d::Work> work = start(*gloo_, aliases);
  // Work::wait can time out only by throwing.
  const auto signal = std::make_shared<std::promise<void>>();
  const std::future<void> done = signal->get_future();
  work->getFuture()->addCallback([signal](c10::ivalue::Future& /*result*/) { signal->set_value(); });
  while (done.wait_for(WaitPolicy::kCheckInterval) != std::future_status::ready) {
    try {
      policy_.check(std::nullopt,
                    std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - began));
    } catch (...) {
      work->getFuture()->addCallback([tensors](c10::ivalue::Future& /*result*/) {});  // it may still write to them
      std::ignore = gloo_.release();  // its destructor would wait for the operation
      throw;
    }
  }
  try {
    work->wait();
  } catch (...) {
    throw NetworkError(text_of(std::current_exception()));
  }
}

}  // namespace heddle
