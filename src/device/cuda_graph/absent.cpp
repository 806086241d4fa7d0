#include "device/device_graph.h"

namespace heddle {

MakeDeviceGraphPool cuda_graph_pool() { return nullptr; }

}  // namespace heddle
