#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>
#include <optional>

/// Streams of any accelerator. On a device that has none to offer, such as the CPU, all of this does nothing.
namespace heddle {

bool has_streams(c10::Device device);

/// A stream beside the default one, of high priority: what runs there is short, and something waits for it.
std::optional<c10::Stream> side_stream(c10::Device device);

/// The work that one stream had been given at some moment.
class Event {
 public:
  Event() = default;
  /// Of the calling thread's current stream.
  explicit Event(c10::Device device);

  /// Makes a stream wait for it; by default the calling thread's current one. The host does not wait.
  void await(std::optional<c10::Stream> stream = {}) const;
  [[nodiscard]] bool has_passed() const { return !event_ || event_->query(); }
  void synchronize() const;

 private:
  std::shared_ptr<c10::Event> event_;
};

/// For a tensor that was allocated on another stream: its memory is not reused until the current one is done with it.
void keep_for_current_stream(const at::Tensor& tensor);

}  // namespace heddle
