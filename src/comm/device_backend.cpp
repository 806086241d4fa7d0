#include "comm/device_backend.h"

#include <ATen/ops/ones.h>
#include <heddle/error.h>

#include <array>
#include <future>
#include <thread>

#include "base/text.h"
#include "cluster/job_board.h"
#include "comm/device_connections.h"
#include "comm/route.h"
#include "device/selection.h"

namespace heddle {
namespace {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

/// A backend's store and threads outlive the job's groups, so this depends on the board alone. It gives up later than
/// the wait for the connection does, which can say more.
WaitPolicy lasting_policy(const CommContext& context) {
  return {.may_spin = [] { return false; },
          .check =
              [board = context.board, limit = 2 * context.timeout](std::optional<int> /*late*/,
                                                                   std::chrono::milliseconds waited) {
                if (const auto failure = board->failure()) throw CommunicationError(failure->text);
                if (waited > limit) throw CommunicationError("the other ranks' devices did not answer");
              }};
}

/// NCCL's set-up blocks without a limit, so it gets a thread that can be left behind.
std::future<BackendPointer> start_connecting(const CommContext& context, const std::string& name,
                                             const std::vector<int>& members, int rank) {
  const DeviceBackend& kind = device_backend_of(context.device.type()).value();
  kind.prepare(context);
  CommContext lasting = context;
  lasting.device_watch = nullptr;
  lasting.timeline = nullptr;
  lasting.tasks = nullptr;
  std::packaged_task<BackendPointer()> task([connect = kind.connect, lasting, name, members, rank] {
    make_current(lasting.device);
    BackendPointer backend = connect(lasting, name, members, rank, lasting_policy(lasting));
    if (lasting.device_connections) {
      lasting.device_connections->add([backend, device = lasting.device] {
        adopt_device(device);
        backend->abort();
      });
    }
    const at::Tensor count = at::ones({1}, at::device(lasting.device).dtype(at::kInt));
    Route{*backend, lasting.device}.all_reduce(count, Reduce::kSum);
    TORCH_CHECK(count.item<int>() == backend->getSize(), "its first sum is wrong");
    return backend;
  });
  std::future<BackendPointer> result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace

std::optional<DeviceBackend>& device_backend_of(c10::DeviceType type) {
  static auto backends = [] {
    std::array<std::optional<DeviceBackend>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> all;
    all[static_cast<std::size_t>(c10::kCUDA)] = nccl_backend();
    return all;
  }();
  return backends.at(static_cast<std::size_t>(type));
}

std::string describe_device_backend(const CommContext& context) {
  const std::string& list = context.device_interface;
  return concat(
      device_backend_of(context.device.type()).value().name, " on ",
      list.empty() ? "an interface of its choice" : "interface " + list.substr(list.starts_with('=') ? 1 : 0));
}

BackendPointer connect_device_backend(const CommContext& context, const std::string& name,
                                      const std::vector<int>& members, int rank, const WaitPolicy& policy) {
  using namespace std::chrono_literals;
  Bulletins& bulletins = context.board->bulletins();
  const auto key_of = [&](int member) { return concat(name, "/connected/", member); };
  std::future<BackendPointer> pending = start_connecting(context, name, members, rank);
  BackendPointer backend;
  std::vector<int> missing = members;
  for (const auto start = std::chrono::steady_clock::now();; std::this_thread::sleep_for(1ms)) {
    if (pending.valid() && pending.wait_for(WaitPolicy::kCheckInterval) == std::future_status::ready) {
      backend = pending.get();
      bulletins.post(key_of(members[rank]), "", Bulletins::Reach::kAllHosts);
    }
    std::erase_if(missing, [&](int member) { return bulletins.find(key_of(member)).has_value(); });
    if (missing.empty()) return backend;
    const auto waited = std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
    if (waited >= context.timeout) {
      throw CommunicationError(concat(name_ranks(missing), " did not connect within ", context.timeout.count(),
                                      " s (the timeout option). Check that the hosts reach each other on that ",
                                      "interface, or set network_interface. NCCL_DEBUG=INFO shows what NCCL tries"));
    }
    policy.check(std::nullopt, waited);
  }
}

}  // namespace heddle
