#pragma once

#include <cstdint>
#include <string_view>

namespace heddle {

/// A well-mixed function of both values (SplitMix64's finaliser). Shuffles depend on it: it must never change.
constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  const auto scramble = [](std::uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  };
  return scramble(scramble(seed) + ((value + 1) * 0x9e3779b97f4a7c15));
}

/// FNV-1a: unlike `std::hash`, the same in every process.
constexpr std::uint64_t fingerprint(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

}  // namespace heddle
