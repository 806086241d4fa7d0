#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

#include "compat/dispatch_keys.h"

namespace heddle {

/// While it lives, it is given each operator that this thread calls below autograd, backward passes included, and must
/// run it. Composite operators arrive in their parts.
class OperatorTap {
 public:
  OperatorTap(const OperatorTap&) = delete;
  OperatorTap& operator=(const OperatorTap&) = delete;

  /// This thread's, unless it is paused.
  static OperatorTap* active();

  /// Makes `tap`, which may be null, the active one while it lives.
  class Switch {
   public:
    explicit Switch(OperatorTap* tap);
    ~Switch();
    Switch(const Switch&) = delete;
    Switch& operator=(const Switch&) = delete;

   private:
    OperatorTap* outer_;
  };

  /// Called with the tap paused.
  virtual void on_call(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;
  /// Throws, because the thread is about to do something that operators cannot describe.
  virtual void refuse(const std::string& cause) = 0;

 protected:
  OperatorTap();
  ~OperatorTap();

 private:
  Switch switch_;
  ThreadKeyGuard key_;
  bool had_backward_threads_;
};

/// For work that a dry run must not do, such as talking to other ranks. `cause` completes "the function ...".
inline void refuse_if_recorded(const char* cause) {
  if (OperatorTap* tap = OperatorTap::active()) tap->refuse(cause);
}

}  // namespace heddle
