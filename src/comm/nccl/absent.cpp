#include "comm/device_backend.h"

namespace heddle {

std::optional<DeviceBackend> nccl_backend() { return std::nullopt; }

}  // namespace heddle
