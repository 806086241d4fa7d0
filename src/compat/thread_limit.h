#pragma once

#include <optional>

namespace heddle {

/// How many threads LibTorch's operators take when one thread calls them. `at::set_num_threads` would also set it for
/// every thread that has yet to run an operator, the host's included.
class ThreadLimit {
 public:
  /// Limits the calling thread alone. False if this LibTorch has one pool for all threads, as it has without OpenMP.
  static bool set(int threads);

  /// Notes the calling thread's limit, if it has been `set`.
  ThreadLimit();
  /// Gives that limit to the calling thread, which works for the other.
  void inherit() const;

 private:
  std::optional<int> threads_;
};

}  // namespace heddle
