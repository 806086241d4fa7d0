#pragma once

#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

/// Devices and streams of any type, reached without the headers of CUDA or another vendor.
namespace heddle {

/// Whether this LibTorch was built for `type`, or a plug-in has added it.
inline bool has_device_interface(c10::DeviceType type) { return c10::impl::hasDeviceGuardImpl(type); }

inline const c10::impl::DeviceGuardImplInterface& device_interface(c10::DeviceType type) {
  return *c10::impl::getDeviceGuardImpl(type);
}

inline const at::MPSHooksInterface& mps_interface() { return at::detail::getMPSHooks(); }

}  // namespace heddle
