#include "comm/transport.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "comm/backend_choice.h"
#include "comm/device_backend.h"
#include "comm/route.h"
#include "device/stream.h"

namespace heddle {

struct Transport::Connection : Backends {
  WaitPolicy policy;
  c10::intrusive_ptr<c10d::Backend> on_device = {};  // made on first use, which takes NCCL a while
};

Transport::Transport() = default;

Transport::Transport(const CommContext& context, const std::string& name, std::vector<int> members,
                     std::shared_ptr<WaitMonitor> monitor, WaitMonitor::Kind kind)
    : context_(context), name_(name), members_(std::move(members)), monitor_(std::move(monitor)), kind_(kind) {
  if (size() == 1) return;
  rank_ = static_cast<int>(std::ranges::find(members_, context.board->own_rank()) - members_.begin());
  const WaitPolicy policy = monitor_->policy_for(members_);
  const c10::InferenceMode writable_anywhere(false);
  monitor_->run(WaitMonitor::Kind::kConnection, [&] {
    connection_ =
        std::make_unique<Connection>(Connection{connect_backends(context, name, members_, rank_, policy), policy});
  });
}

Transport::~Transport() {
  if (!connection_ || !connection_->on_device) return;
  try {
    // The other ranks need this one's last kernels, unless the job is failing anyway.
    if (!monitor_->has_failed() && std::uncaught_exceptions() == 0 && !context_.board->failure())
      Event(context_.device).synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the driver may have gone already, at exit
  }
}

Route Transport::route_for(c10::Device device, bool gradients) {
  if (!context_.uses_device_backend || device.type() != context_.device.type()) {
    return {gradients ? *connection_->for_gradients : *connection_->exact, at::kCPU};
  }
  if (!connection_->on_device) {
    connection_->on_device =
        device_backend_of(device.type())(context_, name_ + "/device", members_, rank_, connection_->policy);
  }
  const bool rounds =
      gradients && context_.board->host_of(members_.front()) != context_.board->host_of(members_.back());
  return {*connection_->on_device, context_.device, rounds ? context_.gradient_dtype : std::nullopt};
}

void Transport::transfer(c10::function_ref<void()> operation) {
  // The job may have been handed to a thread whose current device is another.
  const bool on_device = kind_ == WaitMonitor::Kind::kTransfer && context_.uses_device_backend;
  const c10::OptionalDeviceGuard own_device(on_device ? std::optional(context_.device) : std::nullopt);
  monitor_->run(kind_, operation);
}

void Transport::all_reduce(const at::Tensor& tensor, Reduce op) {
  if (size() > 1 && tensor.numel() > 0) transfer([&] { route_for(tensor.device()).all_reduce(tensor, op); });
}

void Transport::average_gradients(const at::Tensor& gradients) {
  if (size() == 1 || gradients.numel() == 0) return;
  transfer([&] { route_for(gradients.device(), /*gradients=*/true).all_reduce(gradients, Reduce::kMean); });
}

void Transport::reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op) {
  if (size() == 1 || own.numel() == 0) {
    own.copy_(all.view_as(own));
    return;
  }
  transfer([&] { route_for(all.device()).reduce_scatter(own, all, op); });
}

void Transport::average_gradients(const at::Tensor& own, const at::Tensor& all) {
  if (size() == 1 || own.numel() == 0) return reduce_scatter(own, all, Reduce::kMean);
  transfer([&] { route_for(all.device(), /*gradients=*/true).reduce_scatter(own, all, Reduce::kMean); });
}

void Transport::all_gather(const at::Tensor& all, const at::Tensor& own) {
  if (size() == 1 || own.numel() == 0) {
    if (own.numel() > 0 && !all.is_alias_of(own)) all.copy_(own.view_as(all));
    return;
  }
  transfer([&] { route_for(all.device()).all_gather(all, own); });
}

void Transport::broadcast(const at::Tensor& tensor, int source) {
  if (size() > 1 && tensor.numel() > 0) transfer([&] { route_for(tensor.device()).broadcast(tensor, source); });
}

std::vector<std::string> Transport::all_gather(const std::string& text) {
  auto length = static_cast<std::int64_t>(text.size());
  std::vector<std::int64_t> lengths(size());
  all_gather(at::from_blob(lengths.data(), {size()}, at::kLong), at::from_blob(&length, {1}, at::kLong));
  const std::int64_t longest = std::ranges::max(lengths);
  std::string own = text;
  own.resize(longest);
  std::string all(longest * size(), '\0');
  all_gather(at::from_blob(all.data(), {longest * size()}, at::kByte), at::from_blob(own.data(), {longest}, at::kByte));
  std::vector<std::string> texts;
  texts.reserve(size());
  for (int rank = 0; rank < size(); ++rank) texts.push_back(all.substr(rank * longest, lengths[rank]));
  return texts;
}

}  // namespace heddle
