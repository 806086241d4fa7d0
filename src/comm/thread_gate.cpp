#include "comm/thread_gate.h"

#include <c10/core/GradMode.h>
#include <heddle/error.h>

#include "compat/autograd_graph.h"
#include "compat/operator_tap.h"

namespace heddle {
namespace {

thread_local const ThreadGate::Forward* innermost_forward = nullptr;

/// Unlike `std::thread::id`, it is never reused.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t kNumber = ++threads;
  return kNumber;
}

}  // namespace

ThreadGate::Collective::Collective(ThreadGate* gate) : gate_(gate) {
  refuse_if_recorded("makes a call of Heddle's that a plan cannot hold, such as barrier, save or copy_weights");
  if (gate == nullptr) return;
  const std::scoped_lock lock(gate->mutex_);
  if (gate->depth_ > 0 && gate->belongs_to_another_thread()) {
    throw UsageError(
        "[collective] Another thread is in a collective call of this Fabric. Make them from one thread at a time.");
  }
  if (gate->depth_++ > 0) return;
  gate->last_caller_ = thread_number();
  ++gate->calls_;
}

ThreadGate::Collective::~Collective() {
  if (gate_ == nullptr) return;
  const std::scoped_lock lock(gate_->mutex_);
  --gate_->depth_;
}

ThreadGate::AutogradAccess::AutogradAccess(ThreadGate* gate) : gate_(gate) {
  if (gate != nullptr) gate->admits_autograd_ = true;
}

ThreadGate::AutogradAccess::~AutogradAccess() {
  if (gate_ != nullptr) gate_->admits_autograd_ = false;
}

ThreadGate::Forward::Forward(const ThreadGate& gate)
    : gate_(gate),
      outer_(innermost_forward),
      calls_at_start_(gate.calls_),
      with_gradients_(c10::GradMode::is_enabled()) {
  refuse_if_recorded("runs a model under fsdp, tensor parallelism or sync_batch_norm");
  innermost_forward = this;
}

ThreadGate::Forward::~Forward() { innermost_forward = outer_; }

const ThreadGate::Forward* ThreadGate::own_forward() const {
  const Forward* outermost = nullptr;
  for (const Forward* forward = innermost_forward; forward != nullptr; forward = forward->outer_) {
    if (&forward->gate_ == this) outermost = forward;
  }
  return outermost;
}

bool ThreadGate::belongs_to_another_thread() const {
  return last_caller_ != thread_number() && !(admits_autograd_ && in_backward_pass());
}

std::unique_lock<std::recursive_mutex> ThreadGate::admit_pass() {
  refuse_if_recorded("runs a model that is divided among the ranks");
  std::unique_lock lock(mutex_);
  const Forward* forward = own_forward();
  const bool overlaps = depth_ > 0 || (forward != nullptr && forward->calls_at_start_ != calls_);
  if (overlaps && belongs_to_another_thread()) refuse_forward();
  return lock;
}

bool ThreadGate::in_guest_forward() const { return own_forward() != nullptr && belongs_to_another_thread(); }

bool ThreadGate::in_forward_with_gradients() const {
  const Forward* forward = own_forward();
  return forward != nullptr && forward->with_gradients_;
}

void ThreadGate::refuse_forward() {
  throw UsageError(
      "[forward] This model needs the other ranks, as it does under fsdp, tensor parallelism and sync_batch_norm, and "
      "another thread is using the job. Run it between that thread's calls, or serve from a plain copy of the model "
      "that fabric.copy_weights refreshes.");
}

}  // namespace heddle
