#include "comm/gloo_network.h"

#include <heddle/error.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/exception_text.h"
#include "base/text.h"
#include "os/platform.h"
#include "os/tcp_connections.h"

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
                         std::chrono::milliseconds timeout, std::chrono::seconds watchdog, WaitPolicy policy)
    : policy_(std::move(policy)), watchdog_(watchdog) {
  using Gloo = c10d::ProcessGroupGloo;
  const std::set<int> earlier = tcp_connections();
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
  std::ranges::set_difference(tcp_connections(), earlier, std::back_inserter(connections_));
  std::ranges::for_each(connections_, platform::probe_when_idle);
}

void GlooNetwork::require_peers_answer() const {
  // Later than the heartbeats' limit, as they can say more. They may take another link, though.
  const auto limit = watchdog_ + std::chrono::seconds(3);
  for (const int connection : connections_) {
    if (watchdog_.count() == 0 || platform::unanswered_for(connection) < limit) continue;
    throw NetworkError(concat("the host at ", peer_address_of(connection),
                              " is cut off: it has answered no packet for ", limit.count(), " s"));
  }
}

void GlooNetwork::run(const std::function<c10::intrusive_ptr<c10d::Work>(c10d::Backend&)>& start) {
  const auto began = std::chrono::steady_clock::now();
  const c10::intrusive_ptr<c10d::Work> work = start(*gloo_);
  // Work::wait can time out only by throwing.
  const auto signal = std::make_shared<std::promise<void>>();
  const std::future<void> done = signal->get_future();
  work->getFuture()->addCallback([signal](c10::ivalue::Future& /*result*/) { signal->set_value(); });
  while (done.wait_for(WaitPolicy::kCheckInterval) != std::future_status::ready) {
    try {
      policy_.check(std::nullopt,
                    std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - began));
      if (std::chrono::steady_clock::now() - began > std::chrono::seconds(1)) require_peers_answer();
    } catch (...) {
      std::ignore = gloo_.release();  // its destructor would wait for the operation
      throw;
    }
  }
  try {
    work->wait();
  } catch (...) {
    throw NetworkError(text_of(std::current_exception()));
  }
  // Gloo's thread lets go of the work, and so of its tensors, a moment after it has announced the result.
  while (work.use_count() > 1) std::this_thread::yield();
}

}  // namespace heddle
