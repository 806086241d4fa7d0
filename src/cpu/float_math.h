#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

/// Functions without branches or calls, which the compiler can therefore vectorise for any CPU. Each is within 4 units
/// in the last place, and treats infinities and NaN as <cmath> does. The polynomials are least-squares fits.
namespace heddle::float_math {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
/// log(2) in two parts. The first has so few bits that its product with an exponent is exact.
inline constexpr float kLog2High = 355.0F / 512;
inline constexpr float kLog2Low = static_cast<float>(0.6931471805599453 - (355.0 / 512));

/// The coefficients go from the constant term up.
template <class... Rest>
[[gnu::always_inline]] inline float polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + (x * polynomial(x, rest...));
  }
}

[[gnu::always_inline]] inline float power_of_two(std::int32_t exponent) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(exponent + 127) << 23);
}

[[gnu::always_inline]] inline float exp(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const bool vanishes = x < -104;
  const float bounded = vanishes ? 0 : x > 89 ? 89 : x;  // computing an underflow is slow, and masks make many
  const float shifted = (bounded * 1.44269504F) + kRounder;
  const auto n =
      static_cast<std::int32_t>(std::bit_cast<std::uint32_t>(shifted) - std::bit_cast<std::uint32_t>(kRounder));
  const float r = bounded - ((shifted - kRounder) * kLog2High) - ((shifted - kRounder) * kLog2Low);
  const float of_r =
      1 + (r + (r * r * polynomial(r, 0.5F, 0.166665733F, 0.0416664556F, 0.00836376939F, 0.00139345345F)));
  const float result = of_r * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // 2^n alone may not be a float
  return vanishes ? 0 : result;
}

[[gnu::always_inline]] inline float log(float x) {
  constexpr auto kRootOfHalf = std::bit_cast<std::uint32_t>(0.70710678F);
  const bool is_subnormal = x < std::numeric_limits<float>::min();
  const auto bits = std::bit_cast<std::uint32_t>(x * (is_subnormal ? 0x1p23F : 1));
  const std::int32_t exponent = static_cast<std::int32_t>(bits - kRootOfHalf) >> 23;
  const auto m = std::bit_cast<float>(bits - (static_cast<std::uint32_t>(exponent) << 23));
  const auto n = static_cast<float>(exponent - (is_subnormal ? 23 : 0));
  const float s = (m - 1) / (m + 1);  // log(m) is 2 atanh(s)
  const float of_m = (2 * s) + (s * s * s * polynomial(s * s, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9));
  const float result = (n * kLog2High) + (of_m + (n * kLog2Low));
  const float outside = x == 0 ? -kInfinity : x < 0 ? std::numeric_limits<float>::quiet_NaN() : x;
  return x > 0 && x < kInfinity ? result : outside;
}

[[gnu::always_inline]] inline float log1p(float x) {
  const float sum = 1 + x;
  const float corrected = log(sum) * (x / (sum - 1));  // for what the sum lost
  return sum == 1 || x == kInfinity ? x : corrected;
}

[[gnu::always_inline]] inline float sigmoid(float x) { return 1 / (1 + exp(-x)); }

[[gnu::always_inline]] inline float tanh(float x) {
  const float size = std::fabs(x);
  const float s = x * x;
  const float near =
      size + (size * s * polynomial(s, -0.333333284F, 0.133327827F, -0.0538524948F, 0.0210036375F, -0.00610494334F));
  const float far = 1 - (2 / (exp(2 * size) + 1));
  return std::copysign(size < 0.625F ? near : far, x);
}

[[gnu::always_inline]] inline float erf(float x) {
  const float size = std::fabs(x);
  const float near = size * polynomial(x * x, 1.12837911F, -0.376123488F, 0.112803645F, -0.026716385F, 0.00492327753F,
                                       -0.000565410592F);
  const float far = 1 - exp(polynomial(size > 4 ? 3 : size - 1, -1.84960556F, -2.63896632F, -0.843126774F,
                                       -0.0414619446F, 0.0098166056F, -0.00176506746F, 0.000167904422F));
  return std::copysign(size < 1 ? near : far, x);
}

/// The standard normal distribution at one point. Unlike the rest, it is exact only to 2e-7 of 1.
struct Normal {
  float bell;  // exp(-x^2 / 2)
  float below;

  [[gnu::always_inline]] explicit Normal(float x) : bell(exp(-0.5F * x * x)) {
    const float t = 4 / (4 + std::fabs(x));
    const float tail = bell * t *
                       polynomial(t, 0.0988595287F, 0.111707088F, 0.0268737223F, 0.276846723F, -0.262147753F,
                                  0.33879811F, -0.0909374042F);
    below = x < 0 ? tail : 1 - tail;
  }
};

[[gnu::always_inline]] inline float gelu(float x) { return x * Normal(x).below; }

[[gnu::always_inline]] inline float gelu_slope(float x) {
  const Normal normal(x);
  return normal.below + (x * normal.bell * 0.398942280F);  // 1 / sqrt(2 pi)
}

}  // namespace heddle::float_math
