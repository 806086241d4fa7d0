#include "device/stream.h"

#include <array>
#include <mutex>

#include "compat/device_backends.h"

namespace heddle {
namespace {

const auto& backend_of(c10::Device device) { return device_interface(device.type()); }

/// A plug-in need not implement them, and says so only by throwing.
bool offers_streams(c10::Device device) {
  try {
    const c10::Stream stream = backend_of(device).getNewStream(device);
    c10::Event(device.type()).record(stream);
    return stream != backend_of(device).getStream(device) || stream != backend_of(device).getDefaultStream(device);
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

bool has_streams(c10::Device device) {
  if (device.is_cpu() || device.is_mps()) return false;  // MPS has one stream, which threads must not share
  struct Answer {
    std::once_flag asked;
    bool yes = false;
  };
  static std::array<Answer, c10::COMPILE_TIME_MAX_DEVICE_TYPES> answers;
  Answer& answer = answers.at(static_cast<std::size_t>(device.type()));
  std::call_once(answer.asked, [&] { answer.yes = offers_streams(device); });
  return answer.yes;
}

std::optional<c10::Stream> side_stream(c10::Device device) {
  if (!has_streams(device)) return std::nullopt;
  return backend_of(device).getNewStream(device, /*priority=*/-1);
}

Event::Event(c10::Device device) {
  if (!has_streams(device)) return;
  event_ = std::make_shared<c10::Event>(device.type());
  event_->record(backend_of(device).getStream(device));
}

void Event::await(std::optional<c10::Stream> stream) const {
  if (event_) event_->block(stream ? *stream : backend_of(event_->device()).getStream(event_->device()));
}

void Event::synchronize() const {
  if (!has_passed()) event_->synchronize();
}

void keep_for_current_stream(const at::Tensor& tensor) {
  if (!tensor.defined() || !has_streams(tensor.device()) || !tensor.has_storage()) return;
  const auto& backend = backend_of(tensor.device());
  backend.recordDataPtrOnStream(tensor.storage().data_ptr(), backend.getStream(tensor.device()));
}

}  // namespace heddle
