#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace heddle {
namespace detail {
class ForwardScope;
}  // namespace detail

/// Sets this thread's autocast state until the end of the scope. Get one from `Fabric::autocast()`.
class [[nodiscard]] AutocastGuard {
 public:
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  friend class Fabric;
  friend class detail::ForwardScope;

  /// Without a dtype it changes nothing.
  AutocastGuard(c10::DeviceType device, std::optional<c10::ScalarType> dtype);

  c10::DeviceType device_;
  bool active_;
  bool was_enabled_ = false;
  bool was_caching_ = false;
  c10::ScalarType previous_dtype_ = c10::ScalarType::Undefined;
};

}  // namespace heddle
