#pragma once

#include <pthread.h>

#include <functional>

namespace heddle {

/// A thread for the program's own code, with at least the stack of a main thread. A `std::thread` on macOS has 512 KiB,
/// which a deep autograd graph overruns. The destructor joins it.
class ProgramThread {
 public:
  explicit ProgramThread(std::function<void()> work);
  ~ProgramThread();
  ProgramThread(const ProgramThread&) = delete;
  ProgramThread& operator=(const ProgramThread&) = delete;

 private:
  std::function<void()> work_;
  pthread_t thread_ = {};
};

}  // namespace heddle
