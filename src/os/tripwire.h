#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace heddle {

/// A range of addresses that reads as zeros, and can tell afterwards whether anything has read it. It takes no memory.
class Tripwire {
 public:
  /// Null if the system has no addresses to spare, or cannot tell which pages have been read.
  static std::unique_ptr<Tripwire> create(std::size_t bytes);
  ~Tripwire();
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;

  [[nodiscard]] void* address() const { return address_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool was_read();

 private:
  Tripwire(void* address, std::size_t size);

  void* address_;
  std::size_t size_;
#ifdef __APPLE__
  std::vector<char> pages_;
#else
  std::vector<unsigned char> pages_;
#endif
};

}  // namespace heddle
