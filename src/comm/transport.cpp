#include "comm/transport.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "comm/backend_choice.h"
#include "comm/device_backend.h"
#include "comm/device_watch.h"
#include "comm/messages.h"
#include "comm/route.h"
#include "device/stream.h"

namespace heddle {
namespace {

std::vector<at::Tensor> each(std::span<const Parcel> parcels, at::Tensor Parcel::* side) {
  std::vector<at::Tensor> tensors(parcels.size());
  std::ranges::transform(parcels, tensors.begin(), side);
  return tensors;
}

}  // namespace

struct Transport::Connection : Backends {
  WaitPolicy policy;
  c10::intrusive_ptr<c10d::Backend> on_device = {};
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

void Transport::connect_devices() {
  if (size() == 1 || connection_->on_device) return;
  monitor_->set_call({"the connection of " + describe_device_backend(context_)});
  monitor_->run(WaitMonitor::Kind::kDeviceConnection, [&] {
    connection_->on_device = connect_device_backend(context_, name_ + "/device", members_, rank_, connection_->policy);
  });
}

bool Transport::takes_device_backend(c10::Device device) const {
  return connection_ && connection_->on_device && device.type() == context_.device.type();
}

c10::Device Transport::bulk_device() const {
  return takes_device_backend(context_.device) ? context_.device : at::kCPU;
}

std::size_t Transport::message_bytes() const {
  return bulk_device().is_cpu() ? kHostMessageBytes : kDeviceMessageBytes;
}

void Transport::transfer(c10::Device device, bool gradients, c10::function_ref<void(const Route&)> operation) {
  if (!takes_device_backend(device)) {
    const Route route{gradients ? *connection_->for_gradients : *connection_->exact, at::kCPU};
    return monitor_->run(kind_, [&] { operation(route); });
  }
  const bool rounds =
      gradients && context_.board->host_of(members_.front()) != context_.board->host_of(members_.back());
  // The job may have been handed to a thread whose current device is another.
  const c10::DeviceGuard own_device(context_.device);
  monitor_->run(kind_, [&] {
    operation({*connection_->on_device, context_.device, rounds ? context_.gradient_dtype : std::nullopt});
    context_.device_watch->add(monitor_->call());
  });
}

void Transport::all_reduce(const at::Tensor& tensor, Reduce op) {
  if (size() == 1 || tensor.numel() == 0) return;
  transfer(tensor.device(), /*gradients=*/false, [&](const Route& route) { route.all_reduce(tensor, op); });
}

void Transport::average_gradients(std::span<const at::Tensor> gradients) {
  if (size() == 1) return;
  const at::Tensor all = joined(gradients, 1);
  if (all.numel() == 0) return;
  transfer(all.device(), /*gradients=*/true, [&](const Route& route) { route.all_reduce(all, gradient_op()); });
  split(all, gradients, 1);
}

void Transport::reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op) {
  if (size() == 1 || own.numel() == 0) {
    own.copy_(all.view_as(own));
    return;
  }
  transfer(all.device(), /*gradients=*/false, [&](const Route& route) { route.reduce_scatter(own, all, op); });
}

void Transport::average_gradients(std::span<const Parcel> parcels) {
  if (size() == 1) {
    for (const Parcel& parcel : parcels) reduce_scatter(parcel.own, parcel.all, gradient_op());
    return;
  }
  const std::vector<at::Tensor> shards = each(parcels, &Parcel::own);
  const at::Tensor all = joined(each(parcels, &Parcel::all), size());
  const at::Tensor own = space_for_joined(shards, all.device());
  if (all.numel() == 0) return;
  transfer(all.device(), /*gradients=*/true,
           [&](const Route& route) { route.reduce_scatter(own, all, gradient_op()); });
  split(own, shards, 1);
}

void Transport::all_gather(const at::Tensor& all, const at::Tensor& own) {
  if (size() == 1 || own.numel() == 0) {
    if (own.numel() > 0 && !all.is_alias_of(own)) all.copy_(own.view_as(all));
    return;
  }
  transfer(all.device(), /*gradients=*/false, [&](const Route& route) { route.all_gather(all, own); });
}

void Transport::all_gather(std::span<const Parcel> parcels) {
  if (size() == 1 || parcels.empty()) {
    for (const Parcel& parcel : parcels) all_gather(parcel.all, parcel.own);
    return;
  }
  const std::vector<at::Tensor> wholes = each(parcels, &Parcel::all);
  const at::Tensor all = space_for_joined(wholes, wholes[0].device());
  all_gather(all, joined(each(parcels, &Parcel::own), 1));
  split(all, wholes, size());
}

void Transport::broadcast(const at::Tensor& tensor, int source) {
  if (size() == 1 || tensor.numel() == 0) return;
  transfer(tensor.device(), /*gradients=*/false, [&](const Route& route) { route.broadcast(tensor, source); });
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
