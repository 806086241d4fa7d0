#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/call_site.h>
#include <heddle/reduce.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/work_queue.h"

namespace heddle {

class JobBoard;
class WaitMonitor;
struct Route;

/// What a rank is about to do with the others.
struct Call {
  /// Everything that the ranks must agree on, in words that an error can quote.
  std::string what;
  CallSite site = {};
  bool same_site = false;

  /// "barrier at train.cpp:57"
  [[nodiscard]] std::string text() const;
};

/// What carries data between the ranks of one host.
enum class Transport : std::uint8_t { kSharedMemory, kGloo };

/// How the ranks of a job find each other.
struct Rendezvous {
  JobBoard* board = nullptr;
  Transport transport = Transport::kSharedMemory;
  std::chrono::seconds timeout{};
  /// Empty: the one that has the board's address.
  std::string network_interface = {};
  /// What gradients are rounded to on the network.
  std::optional<c10::ScalarType> gradient_dtype = {};
  /// For a thread that the program's loop does not wait for, so that its waits say nothing of where the rank is.
  bool on_the_side = false;
  c10::Device device = c10::kCPU;
  /// Whether that device's tensors take its own backend, such as NCCL, instead of a detour through host memory.
  bool uses_device_backend = false;
};

bool has_device_backend(c10::DeviceType type);

namespace detail {
class Group;  // there, because public headers hold pointers to it
}
using detail::Group;

/// Ranks that run collectives together. Each operation is `agree`, then any transfers; all of them block.
/// Transfers take contiguous tensors, on the same kind of device on all ranks. With a device backend they are kernels
/// on the current stream, for which the host does not wait. Use a group from one thread at a time, besides its queue's.
class detail::Group {
 public:
  /// A group of one, whose transfers only copy.
  Group();
  /// Connects `members`, which are global ranks. Each of them must call this with the same unique `name`.
  Group(const Rendezvous& rendezvous, const std::string& name, std::vector<int> members, int global_rank,
        std::shared_ptr<WorkQueue> queue = std::make_shared<WorkQueue>());
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }

  /// The same ranks on a connection of their own, for a thread whose operations are in no order with this group's.
  /// Collective.
  [[nodiscard]] std::shared_ptr<Group> duplicate();

  /// For operations that overlap with computation. Any operation started elsewhere waits for these first.
  WorkQueue& queue() { return *queue_; }

  /// Waits for every rank. Throws on all of them, saying what each called, unless the calls match.
  void agree(const Call& call);

  /// Runs the transfers that a request stands for. `own` says whether this rank made it.
  using Server = std::function<void(std::int64_t request, bool own)>;
  void serve_with(Server server) { server_ = std::move(server); }
  /// Has every rank call its server with `request`, which is above 0. Ranks do so whenever they are in `agree` or
  /// `request`, so unlike a call, a request need not be matched.
  void request(std::int64_t request, const Call& call);
  /// Makes `agree` go through a smaller group first, whose requests are then served.
  void agree_first_in(const std::shared_ptr<Group>& inner) { inner_ = inner; }

  /// Has every `agree` also tell the ranks whether `flag` is set on any of them.
  void carry(const std::atomic<bool>& flag) { carried_ = &flag; }
  /// What the last `agree` told. Collective: it agrees on `call` if there has been none since it last answered.
  bool carried_flag_is_set(const Call& call);

  /// Names an error that is about to be thrown as the cause, should this rank now exit with a failure.
  void note_error(const std::string& text) const;

  /// Means that the network may carry in 16 bits: in place, and of this rank's part.
  void average_gradients(const at::Tensor& gradients);
  void average_gradients(const at::Tensor& own, const at::Tensor& all);

  /// In place. Takes int32, int64, floating and complex dtypes.
  void all_reduce(const at::Tensor& tensor, Reduce op);
  void reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op);
  /// `own` may be this rank's part of `all`.
  void all_gather(const at::Tensor& all, const at::Tensor& own);
  void broadcast(const at::Tensor& tensor, int source);
  std::vector<std::string> all_gather(const std::string& text);

 private:
  struct Connection;

  /// For tensors on `device`.
  Route route_for(c10::Device device, bool gradients = false);
  template <class Start>
  void transfer(const Start& start, bool is_agreement = false);
  /// `compared` is what must match, where errors quote `call`.
  void agree_as(const Call& call, const Call& compared);
  /// Posts this rank's call or request, and serves all requests. Returns whether there were any.
  bool meet(const Call& call, const Call& compared, std::int64_t request);
  [[noreturn]] void throw_disagreement(const Call& call);

  Rendezvous rendezvous_;
  std::string name_;
  int duplicates_ = 0;
  std::vector<int> members_ = {0};
  int rank_ = 0;
  std::unique_ptr<WaitMonitor> monitor_;
  std::unique_ptr<Connection> connection_;
  Call current_ = {"launch"};
  std::optional<std::string> broken_;  // after a failed transfer, the ranks are out of step for good
  const std::atomic<bool>* carried_ = nullptr;
  bool carried_is_set_ = false;
  bool carried_is_news_ = false;
  Server server_;
  std::shared_ptr<Group> inner_;
  std::shared_ptr<WorkQueue> queue_ = std::make_shared<WorkQueue>();
};

}  // namespace heddle
