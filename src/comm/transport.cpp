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

const at::Tensor& whole_of(const at::Tensor& tensor) { return tensor; }
const at::Tensor& whole_of(const Parcel& parcel) { return parcel.all; }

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

template <class Item, class Send>
void Transport::transfer_all(std::span<const Item> items, bool gradients, const Send& send) {
  const auto is_empty = [](const Item& item) { return whole_of(item).numel() == 0; };
  if (items.empty()) return;
  const c10::Device device = whole_of(items.front()).device();
  const std::size_t count = takes_device_backend(device) && std::ranges::none_of(items, is_empty) ? items.size() : 1;
  for (std::size_t first = 0; first < items.size(); first += count) {
    if (!is_empty(items[first]))
      transfer(device, gradients, [&](const Route& route) { send(route, items.subspan(first, count)); });
  }
}

void Transport::all_reduce(const at::Tensor& tensor, Reduce op) {
  if (size() == 1) return;
  transfer_all(std::span(&tensor, 1), /*gradients=*/false,
               [&](const Route& route, auto some) { route.all_reduce(some, op); });
}

void Transport::average_gradients(std::span<const at::Tensor> gradients) {
  if (size() == 1) return;
  transfer_all(gradients, /*gradients=*/true,
               [&](const Route& route, auto some) { route.all_reduce(some, gradient_op()); });
}

void Transport::reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op) {
  if (size() == 1) {
    own.copy_(all.view_as(own));
    return;
  }
  const Parcel parcel{all, own};
  transfer_all(std::span(&parcel, 1), /*gradients=*/false,
               [&](const Route& route, auto some) { route.reduce_scatter(some, op); });
}

void Transport::average_gradients(std::span<const Parcel> parcels) {
  if (size() == 1) {
    for (const Parcel& parcel : parcels) reduce_scatter(parcel.own, parcel.all, gradient_op());
    return;
  }
  transfer_all(parcels, /*gradients=*/true,
               [&](const Route& route, auto some) { route.reduce_scatter(some, gradient_op()); });
}

void Transport::all_gather(const at::Tensor& all, const at::Tensor& own) {
  const Parcel parcel{all, own};
  all_gather(std::span(&parcel, 1));
}

void Transport::all_gather(std::span<const Parcel> parcels) {
  if (size() > 1) {
    return transfer_all(parcels, /*gradients=*/false, [](const Route& route, auto some) { route.all_gather(some); });
  }
  for (const auto& [all, own] : parcels) {
    if (own.numel() > 0 && !all.is_alias_of(own)) all.copy_(own.view_as(all));
  }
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
