#include "cpu/zeros.h"

#include <algorithm>

#include "cpu/vectorised.h"

namespace heddle {
namespace {

HEDDLE_VECTORISED void clear_runs(float* values, std::int64_t count) {
  constexpr std::int64_t kRun = 64;
  const std::int64_t whole = count / kRun * kRun;
  for (std::int64_t i = 0; i < whole; i += kRun) {
    if (!is_all_zeros(values + i, kRun)) std::fill_n(values + i, kRun, 0.0F);
  }
  std::fill(values + whole, values + count, 0.0F);
}

}  // namespace

void clear_floats(float* values, std::int64_t count) { clear_runs(values, count); }

}  // namespace heddle
