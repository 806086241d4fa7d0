#pragma once

#include <memory>

namespace heddle::detail {

/// A member by which a plan can tell that the object it calls is still there. Copies and moves get one of their own.
class Lifetime {
 public:
  Lifetime() = default;
  Lifetime(const Lifetime& /*other*/) {}
  Lifetime& operator=(const Lifetime& /*other*/) { return *this; }  // NOLINT(*-self-assignment,cert-oop54-cpp)
  ~Lifetime() = default;

  [[nodiscard]] std::weak_ptr<void> watch() const { return token_; }

 private:
  std::shared_ptr<void> token_ = std::make_shared<char>();
};

}  // namespace heddle::detail
