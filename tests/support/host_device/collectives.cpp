#include <c10/util/ScopeExit.h>

#include <mutex>
#include <thread>

#include "base/text.h"
#include "comm/backend_choice.h"
#include "comm/device_backend.h"
#include "os/environment.h"
#include "os/socket.h"
#include "support/host_device/parts.h"

namespace heddle::testing::host_device {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

std::mutex messages_mutex;
std::vector<Message> messages;

std::string with_op(const char* collective, const c10d::ReduceOp& op) {
  return concat(collective, op == c10d::ReduceOp::SUM ? " sum" : op == c10d::ReduceOp::AVG ? " avg" : "");
}

/// Stands in for NCCL: a collective is a kernel on the current stream, after this communicator's earlier ones.
class StreamOrderedBackend final : public c10d::Backend {
 public:
  explicit StreamOrderedBackend(c10::intrusive_ptr<c10d::Backend> host)
      : Backend(host->getRank(), host->getSize()), host_(std::move(host)) {}

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run(with_op("all_reduce", options.reduceOp), tensors, tensors,
               [options](Backend& host, at::Tensor& all, at::Tensor& /*own*/) {
                 Tensors values = {all};
                 host.allreduce(values, options);
               });
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run("broadcast", tensors, tensors, [options](Backend& host, at::Tensor& all, at::Tensor& /*own*/) {
      Tensors values = {all};
      host.broadcast(values, options);
    });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& /*options*/) override {
    return run("all_gather", outputs, inputs,
               [](Backend& host, at::Tensor& all, at::Tensor& own) { host._allgather_base(all, own); });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs = {output};
    Tensors inputs = {input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return run(
        with_op("reduce_scatter", options.reduceOp), inputs, outputs,
        [options](Backend& host, at::Tensor& all, at::Tensor& own) { host._reduce_scatter_base(own, all, options); });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs = {output};
    Tensors inputs = {input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

 private:
  static Tensors aliases_of(const Tensors& tensors) {
    Tensors aliases;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == current_stream().device(), "A collective got a tensor on ", tensor.device());
      TORCH_CHECK(tensor.dtype() == tensors[0].dtype(), "A collective got tensors of several dtypes");
      aliases.push_back(cpu_alias(tensor));
    }
    return aliases;
  }

  WorkPtr run(const std::string& name, const Tensors& wholes, const Tensors& parts,
              const std::function<void(Backend&, at::Tensor& all, at::Tensor& own)>& collective) {
    Message message{name, wholes.size(), 0};
    for (const at::Tensor& tensor : wholes) message.bytes += tensor.nbytes();
    {
      const std::scoped_lock lock(messages_mutex);
      messages.push_back(std::move(message));
    }
    launch(current_stream(), [host = host_, done = done_, all = aliases_of(wholes), own = aliases_of(parts),
                              turn = launched_++, collective]() mutable {
      for (std::uint64_t seen = *done; seen < turn; seen = *done) done->wait(seen);
      const auto pass_on = c10::make_scope_exit([&] { ++*done, done->notify_all(); });
      for (std::size_t i = 0; i < all.size(); ++i) collective(*host, all[i], own[i]);
    });
    return nullptr;
  }

  c10::intrusive_ptr<c10d::Backend> host_;
  std::uint64_t launched_ = 0;
  std::shared_ptr<std::atomic<std::uint64_t>> done_ = std::make_shared<std::atomic<std::uint64_t>>(0);
};

}  // namespace

std::vector<Message> take_messages() {
  const std::scoped_lock lock(messages_mutex);
  return std::exchange(messages, {});
}

void register_collectives() {
  device_backend_of(kType) = {
      .name = "the stand-in for NCCL",
      .identity_of =
          [](c10::Device device) {
            return concat(read_variable("NCCL_HOSTID").value_or(host_name()), "/",
                          read_variable("HOSTDEV_VISIBLE_DEVICE").value_or(std::to_string(device.index())));
          },
      .prepare = [](const CommContext& /*context*/) {},
      .connect = [](const CommContext& context, const std::string& name, const std::vector<int>& members, int rank,
                    const WaitPolicy& policy) -> c10::intrusive_ptr<c10d::Backend> {
        if (const auto hang = faults().connection_hangs; hang.count() > 0) {
          std::this_thread::sleep_for(hang);
          TORCH_CHECK(false, "hostdev could not connect");
        }
        return c10::make_intrusive<StreamOrderedBackend>(connect_backends(context, name, members, rank, policy).exact);
      }};
}

}  // namespace heddle::testing::host_device
