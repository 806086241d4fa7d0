#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace heddle {

/// Zero-filled memory that processes on one host share. It is freed when the last of them ends.
class SharedMemory {
 public:
  static std::unique_ptr<SharedMemory> create(std::size_t bytes);
  /// Maps memory that another process created, by its `path()`.
  static std::unique_ptr<SharedMemory> open(const std::string& path);
  /// For the threads of this process alone. It has no descriptor and no path.
  static std::unique_ptr<SharedMemory> create_private(std::size_t bytes);
  /// Maps memory whose descriptor this process inherited, and takes the descriptor over.
  explicit SharedMemory(int descriptor);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::string path() const;

 private:
  SharedMemory() = default;

  int descriptor_ = -1;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace heddle
