#pragma once

namespace heddle {

/// How 16-mixed chooses its loss scale. The defaults are PyTorch's, with a floor at fp16's smallest normal number.
struct LossScaling {
  double initial = 65536;
  bool dynamic = true;
  /// Steps without an overflow after which the scale doubles.
  int window = 2000;
  /// The scale is halved at each overflow once there have been this many since it last doubled.
  int hysteresis = 1;
  double minimum = 0x1p-14;
};

}  // namespace heddle
