#pragma once

#include <c10/util/Exception.h>

#include <atomic>

#include "base/text.h"

namespace heddle {

/// cuDNN wants an RNN's weights in a layout of its own, which a bucket is not. LibTorch then warns at every call, with
/// advice that would not help. While this lives, the thread's warnings of that become one notice for the process.
class RepackingWarningFilter final : c10::WarningHandler {
 public:
  explicit RepackingWarningFilter(bool speaks) : speaks_(speaks) {}

 private:
  void process(const c10::Warning& warning) override {
    if (!warning.msg().starts_with("RNN module weights are not part of single contiguous"))
      return next_->process(warning);
    static std::atomic<bool> was_said = false;
    if (!speaks_ || was_said.exchange(true)) return;
    notice(
        "Under ZeRO and FSDP, cuDNN copies an RNN's weights into its own layout at every call. That costs some time "
        "and memory, and flatten_parameters() does not help. Under \"ddp\" there is no copy.");
  }

  bool speaks_;
  c10::WarningHandler* next_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard installed_{this};
};

}  // namespace heddle
