#pragma once

#include <array>

#include "cpu/loop.h"

namespace heddle {

/// One thread's registers, and its place in a loop.
class Loop::Worker {
 public:
  /// In elements.
  static constexpr std::int64_t kTile = 256;

  Worker(const Loop& loop, std::span<std::byte* const> addresses);  // NOLINT(*-member-init)
  /// Inlined into a function for each vector width.
  [[gnu::always_inline]] inline void run(std::int64_t first_tile, std::int64_t end);

 private:
  [[gnu::always_inline]] inline void run(const Step& step);
  template <class T>
  [[gnu::always_inline]] inline const float* load(std::int32_t array, float* to) const;
  template <class T>
  [[gnu::always_inline]] inline void store(std::int32_t array, const float* from) const;

  /// The tile's first element in an array, and the strides from there.
  template <class T>
  struct Window {
    T* data;
    std::int64_t down;
    std::int64_t along;
    bool is_dense;
  };
  template <class T>
  [[nodiscard, gnu::always_inline]] inline Window<T> window(std::int32_t array) const;
  void enter_plane(std::int64_t plane);

  const Loop& loop_;
  std::span<std::byte* const> addresses_;
  /// In elements, to the matrix that the tile is in.
  std::array<std::int64_t, kMostArrays> plane_offsets_;
  std::int64_t row_ = 0;
  std::int64_t column_ = 0;
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  /// A register's values are in its own memory, or in an array.
  std::array<const float*, kMostInstructions> values_;
  alignas(64) std::array<std::array<float, kTile>, kMostInstructions> registers_;
};

}  // namespace heddle
