#include "os/program_thread.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "os/platform.h"

namespace heddle {

ProgramThread::ProgramThread(std::function<void()> work) : work_(std::move(work)) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  std::size_t stack_bytes = 0;
  pthread_attr_getstacksize(&attributes, &stack_bytes);
  pthread_attr_setstacksize(&attributes, std::max(stack_bytes, std::size_t{8} << 20));
  const auto run = [](void* self) -> void* {
    static_cast<ProgramThread*>(self)->work_();
    return nullptr;
  };
  const int error = pthread_create(&thread_, &attributes, run, this);
  pthread_attr_destroy(&attributes);
  if (error == 0) return;
  errno = error;
  platform::throw_system_error("start a thread");
}

ProgramThread::~ProgramThread() { pthread_join(thread_, nullptr); }

}  // namespace heddle
