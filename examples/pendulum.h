#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace examples {

/// A pendulum whose motor is too weak to lift it directly, with the constants of Gymnasium's Pendulum-v1.
class Pendulum {
 public:
  static constexpr float kHanging = std::numbers::pi_v<float>;
  /// The angle's cosine and sine, and its rate, each within -1 and 1.
  using Observation = std::array<float, 3>;

  /// An angle of 0 is upright.
  explicit Pendulum(float angle, float spin = 0) : angle_(angle), spin_(spin) {}

  /// Runs the motor for 50 ms with an `effort` from -1 to 1. Returns the reward, which is 0 at best.
  float drive(float effort) {
    constexpr float kGravity = 10;
    constexpr float kMostTorque = 2;
    constexpr float kSeconds = 0.05F;
    const float torque = kMostTorque * std::clamp(effort, -1.0F, 1.0F);
    const float cost = (angle_ * angle_) + (0.1F * spin_ * spin_) + (0.001F * torque * torque);
    spin_ =
        std::clamp(spin_ + (kSeconds * ((1.5F * kGravity * std::sin(angle_)) + (3 * torque))), -kMostSpin, kMostSpin);
    angle_ = std::remainder(angle_ + (kSeconds * spin_), 2 * kHanging);
    return -cost;
  }

  [[nodiscard]] Observation observation() const { return {std::cos(angle_), std::sin(angle_), spin_ / kMostSpin}; }
  [[nodiscard]] bool is_upright() const { return std::abs(angle_) < 0.3F && std::abs(spin_) < 1; }

 private:
  static constexpr float kMostSpin = 8;

  float angle_;
  float spin_;
};

}  // namespace examples
