#include "state/exported/setting.h"

#include <limits>

namespace heddle::exported {

c10::ScalarType Setting::stored_dtype(c10::ScalarType exported) const {
  const auto found = dtypes.find(exported);
  return found != dtypes.end() ? found->second : exported;
}

c10::ScalarType Setting::computed_dtype(c10::ScalarType exported) const {
  const c10::ScalarType stored = stored_dtype(exported);
  return stored != exported && c10::elementSize(stored) < 4 && c10::elementSize(exported) >= 4 ? c10::kFloat : stored;
}

double largest_value_of(c10::ScalarType dtype) {
  if (dtype == c10::kHalf) return std::numeric_limits<c10::Half>::max();
  if (dtype == c10::kBFloat16) return std::numeric_limits<c10::BFloat16>::max();
  return dtype == c10::kFloat ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

}  // namespace heddle::exported
