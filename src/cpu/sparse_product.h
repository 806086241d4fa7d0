#pragma once

#include <cstdint>

#include "cpu/matrix_product.h"

namespace heddle {

/// Products that pass over the zeros of their left matrix. A ReLU leaves half of its result zero, and as much of its
/// gradient or more.
struct SparsePanel {
  static constexpr std::int64_t kMostRows = 128;
  /// Two rows share their loads, which sets the order of their terms. So panels must not part them.
  static constexpr std::int64_t kTileRows = 2;
  static constexpr std::int64_t kTileColumns = 2 * ProductBlock::kMostColumns;
};

/// Whether they are faster than dense tiles on this CPU, judged by a fixed sample of the left matrix.
bool suits_sparse_panels(const MatrixProduct& product);

/// The panel is part of a product that suits, and its columns are whole tiles.
void multiply_sparse(const MatrixProduct& panel);

}  // namespace heddle
