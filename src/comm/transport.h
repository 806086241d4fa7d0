#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/reduce.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/parcel.h"
#include "comm/wait_monitor.h"

namespace heddle {

struct Route;

/// Moves data among a set of ranks. It checks nothing: the ranks must first agree on what they will transfer.
///
/// Transfers take contiguous tensors, on the same kind of device on all ranks. They block, except that with a device
/// backend they are kernels on the current stream. Use a transport from one thread at a time.
class Transport {
 public:
  /// For one rank, whose transfers only copy.
  Transport();
  /// Connects `members`, which are global ranks. Each must call this with the same unique `name`. `monitor` watches
  /// each transfer, and counts it as a `kind`.
  Transport(const CommContext& context, const std::string& name, std::vector<int> members,
            std::shared_ptr<WaitMonitor> monitor, WaitMonitor::Kind kind);
  ~Transport();
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] const CommContext& context() const { return context_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Connects the device's own backend. Until then, its tensors travel through host memory. Collective.
  void connect_devices();
  /// Where large tensors should be to travel fastest, and how many bytes of them make a good message.
  [[nodiscard]] c10::Device bulk_device() const;
  [[nodiscard]] std::size_t message_bytes() const;

  /// What gradients must have been multiplied by. NVLink's switches can sum, but not average.
  [[nodiscard]] double gradient_scale() const { return context_.uses_device_backend ? 1.0 / size() : 1; }
  /// Averages gradients of one dtype in one message, which the network may round to 16 bits. The first form works in
  /// place; the second keeps only this rank's shards.
  void average_gradients(std::span<const at::Tensor> gradients);
  void average_gradients(std::span<const Parcel> parcels);

  /// In place. Takes int32, int64, floating and complex dtypes.
  void all_reduce(const at::Tensor& tensor, Reduce op);
  void reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op);
  /// `own` may be this rank's part of `all`.
  void all_gather(const at::Tensor& all, const at::Tensor& own);
  /// As one message. They are joined by a copy, because the coalesced calls of LibTorch 2.16 send them one by one.
  void all_gather(std::span<const Parcel> parcels);
  void broadcast(const at::Tensor& tensor, int source);
  std::vector<std::string> all_gather(const std::string& text);

 private:
  struct Connection;

  [[nodiscard]] bool takes_device_backend(c10::Device device) const;
  [[nodiscard]] Reduce gradient_op() const { return context_.uses_device_backend ? Reduce::kSum : Reduce::kMean; }
  /// For tensors on `device`.
  void transfer(c10::Device device, bool gradients, c10::function_ref<void(const Route&)> operation);

  CommContext context_;
  std::string name_;
  std::vector<int> members_ = {0};
  int rank_ = 0;
  std::shared_ptr<WaitMonitor> monitor_;
  WaitMonitor::Kind kind_ = WaitMonitor::Kind::kTransfer;
  std::unique_ptr<Connection> connection_;
};

}  // namespace heddle
