#pragma once

#include <cstddef>
#include <cstdint>

namespace heddle {

/// Writes a matrix of `rows` by `columns` elements of 2 or 4 bytes as its transpose. Strides are in elements.
void transpose(const void* from, std::int64_t from_stride, void* to, std::int64_t to_stride, std::int64_t rows,
               std::int64_t columns, std::size_t element_bytes);

}  // namespace heddle
