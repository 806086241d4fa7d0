#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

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
/// Among threads, one that waits for a rank which has failed goes on waiting until the communicator is aborted.
class StreamOrderedBackend final : public c10d::Backend {
 public:
  StreamOrderedBackend(c10::intrusive_ptr<c10d::Backend> host, bool among_threads)
      : Backend(host->getRank(), host->getSize()),
        host_(std::move(host)),
        aborted_(among_threads ? std::make_shared<std::atomic<bool>>(false) : nullptr) {}

  void abort() override {
    *aborted_ = true;
    aborted_->notify_all();
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run(
        {with_op("all_reduce", options.reduceOp), tensors.at(0).nbytes()},
        [values = Tensors{alias_of(tensors[0])}, options](Backend& host) mutable { host.allreduce(values, options); });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run({"broadcast", tensors.at(0).nbytes()}, [values = Tensors{alias_of(tensors[0])}, options](
                                                          Backend& host) mutable { host.broadcast(values, options); });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    return run({"all_gather", output.nbytes()}, [all = alias_of(output), own = alias_of(input)](Backend& host) mutable {
      host._allgather_base(all, own);
    });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run({with_op("reduce_scatter", options.reduceOp), input.nbytes()},
               [own = alias_of(output), all = alias_of(input), options](Backend& host) mutable {
                 host._reduce_scatter_base(own, all, options);
               });
  }

 private:
  static at::Tensor alias_of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.device() == current_stream().device(), "A collective got a tensor on ", tensor.device());
    return cpu_alias(tensor);
  }

  WorkPtr run(Message message, std::function<void(Backend&)> collective) {
    {
      const std::scoped_lock lock(messages_mutex);
      messages.push_back(std::move(message));
    }
    launch(current_stream(),
           [host = host_, done = done_, aborted = aborted_, turn = launched_++, collective = std::move(collective)] {
             for (std::uint64_t seen = *done; seen < turn; seen = *done) done->wait(seen);
             const auto pass_on = c10::make_scope_exit([&] { ++*done, done->notify_all(); });
             if (aborted && *aborted) return;
             try {
               collective(*host);
             } catch (const CommunicationError&) {
               if (!aborted) throw;
               aborted->wait(false);
             }
           });
    return nullptr;
  }

  c10::intrusive_ptr<c10d::Backend> host_;
  std::shared_ptr<std::atomic<bool>> aborted_;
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
        return c10::make_intrusive<StreamOrderedBackend>(connect_backends(context, name, members, rank, policy).exact,
                                                         context.device_connections != nullptr);
      }};
}

}  // namespace heddle::testing::host_device
