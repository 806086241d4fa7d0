#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace heddle {

/// Keeps a rank's threads from mixing their messages. A thread that makes a collective call has the job to itself. A
/// forward pass that needs the other ranks may run on any thread, but throws if it overlaps with such a call.
///
/// A thread waits only for another's exchange with the other ranks, never for the program's own code.
class ThreadGate {
 public:
  /// Spans a collective call. Calls may nest. A null gate admits everything.
  class Collective {
   public:
    explicit Collective(ThreadGate* gate);
    ~Collective();
    Collective(const Collective&) = delete;
    Collective& operator=(const Collective&) = delete;

   private:
    ThreadGate* gate_;
  };

  /// Spans a forward pass on the calling thread.
  class Forward {
   public:
    explicit Forward(const ThreadGate& gate);
    ~Forward();
    Forward(const Forward&) = delete;
    Forward& operator=(const Forward&) = delete;

   private:
    friend ThreadGate;

    const ThreadGate& gate_;
    const Forward* outer_;
    std::uint64_t calls_at_start_;
    bool with_gradients_;
  };

  /// While it lives, autograd's threads count as the caller. An accelerator's backward pass runs on one of those.
  class AutogradAccess {
   public:
    explicit AutogradAccess(ThreadGate* gate);
    ~AutogradAccess();
    AutogradAccess(const AutogradAccess&) = delete;
    AutogradAccess& operator=(const AutogradAccess&) = delete;

   private:
    ThreadGate* gate_;
  };

  /// For a pass to hold while it communicates. Throws a `UsageError` if another thread is in a collective call, or has
  /// made one since this thread's forward began: the weights may have changed in between.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> admit_pass();

  /// Whether the caller is in a forward pass, and is not the thread that made the last collective call.
  [[nodiscard]] bool in_guest_forward() const;
  [[nodiscard]] bool in_forward_with_gradients() const;

  [[noreturn]] static void refuse_forward();

 private:
  [[nodiscard]] const Forward* own_forward() const;
  [[nodiscard]] bool belongs_to_another_thread() const;

  std::recursive_mutex mutex_;
  int depth_ = 0;
  std::atomic<bool> admits_autograd_ = false;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<std::uint64_t> last_caller_ = 0;
};

}  // namespace heddle
