#include "os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/text.h"
#include "os/platform.h"

namespace heddle {
namespace {

[[noreturn]] void close_and_throw(int descriptor, std::string_view action) {
  const int error = errno;
  close(descriptor);
  errno = error;
  platform::throw_system_error(action);
}

}  // namespace

std::unique_ptr<SharedMemory> SharedMemory::create(std::size_t bytes) {
  const int descriptor = platform::open_anonymous_file();
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) {
    close_and_throw(descriptor, concat("reserve ", bytes, " bytes of shared memory"));
  }
  return std::make_unique<SharedMemory>(descriptor);
}

std::unique_ptr<SharedMemory> SharedMemory::open(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) platform::throw_system_error("open shared memory at " + path);
  return std::make_unique<SharedMemory>(descriptor);
}

std::unique_ptr<SharedMemory> SharedMemory::create_private(std::size_t bytes) {
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) platform::throw_system_error(concat("map ", bytes, " bytes of memory"));
  memory->data_ = static_cast<std::byte*>(address);
  memory->size_ = bytes;
  return memory;
}

SharedMemory::SharedMemory(int descriptor) : descriptor_(descriptor) {
  struct stat status = {};
  if (fstat(descriptor, &status) != 0) close_and_throw(descriptor, "find the job's shared memory");
  size_ = static_cast<std::size_t>(status.st_size);
  void* address = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) close_and_throw(descriptor, concat("map ", size_, " bytes of shared memory"));
  data_ = static_cast<std::byte*>(address);
}

SharedMemory::~SharedMemory() {
  if (data_ != nullptr) munmap(data_, size_);
  if (descriptor_ >= 0) close(descriptor_);
}

std::string SharedMemory::path() const { return platform::path_of_descriptor(descriptor_); }

}  // namespace heddle
