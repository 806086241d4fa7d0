#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include "cluster/job_board.h"
#include "comm/backend_choice.h"
#include "comm/device_backend.h"
#include "support/host_device/parts.h"

namespace heddle::testing::host_device {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Stands in for NCCL: a collective is a kernel on the current stream, after this communicator's earlier ones.
class StreamOrderedBackend final : public c10d::Backend {
 public:
  explicit StreamOrderedBackend(c10::intrusive_ptr<c10d::Backend> host)
      : Backend(host->getRank(), host->getSize()), host_(std::move(host)) {}

  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return run([values = std::vector{alias_of(tensors.at(0))}, options](Backend& host) mutable {
      host.allreduce(values, options);
    });
  }
  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return run([values = std::vector{alias_of(tensors.at(0))}, options](Backend& host) mutable {
      host.broadcast(values, options);
    });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    return run(
        [all = alias_of(output), own = alias_of(input)](Backend& host) mutable { host._allgather_base(all, own); });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run([own = alias_of(output), all = alias_of(input), options](Backend& host) mutable {
      host._reduce_scatter_base(own, all, options);
    });
  }

 private:
  static at::Tensor alias_of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.device() == current_stream().device(), "A collective got a tensor on ", tensor.device());
    return cpu_alias(tensor);
  }

  WorkPtr run(std::function<void(Backend&)> collective) {
    launch(current_stream(), [host = host_, done = done_, turn = launched_++, collective = std::move(collective)] {
      for (std::uint64_t seen = *done; seen < turn; seen = *done) done->wait(seen);
      const auto pass_on = c10::make_scope_exit([&] { ++*done, done->notify_all(); });
      collective(*host);
    });
    return nullptr;
  }

  c10::intrusive_ptr<c10d::Backend> host_;
  std::uint64_t launched_ = 0;
  std::shared_ptr<std::atomic<std::uint64_t>> done_ = std::make_shared<std::atomic<std::uint64_t>>(0);
};

}  // namespace

void register_collectives() {
  device_backend_of(kType) = [](const CommContext& context, const std::string& name, const std::vector<int>& members,
                                int rank, const WaitPolicy& /*policy*/) {
    const auto check = [context](std::optional<int> /*late*/, std::chrono::milliseconds waited) {
      if (context.board->failure() || waited > context.timeout)
        throw CommunicationError("a collective on hostdev gave up");
    };
    return c10::make_intrusive<StreamOrderedBackend>(
        connect_backends(context, name, members, rank, {[] { return false; }, check}).exact);
  };
}

}  // namespace heddle::testing::host_device
