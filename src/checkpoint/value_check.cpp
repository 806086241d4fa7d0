#include "checkpoint/value_check.h"

#include <cstring>
#include <limits>

namespace heddle::checkpoint {
namespace {

/// Without its sign, a NaN's bits are greater than an infinity's.
template <class Bits>
bool all_below(std::string_view bytes, Bits infinity, ValueCheck value_check) {
  const Bits most = value_check == ValueCheck::kFinite ? infinity - 1 : infinity;
  Bits found = 0;
  for (std::size_t at = 0; at < bytes.size() / sizeof(Bits); ++at) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[at * sizeof(Bits)], sizeof(Bits));
    found |= static_cast<Bits>(bits & std::numeric_limits<Bits>::max()) > most ? 1 : 0;
  }
  return found == 0;
}

}  // namespace

bool passes_check(std::string_view bytes, c10::ScalarType dtype, ValueCheck value_check) {
  if (value_check == ValueCheck::kAnything) return true;
  switch (c10::toRealValueType(dtype)) {
    case c10::kDouble:
      return all_below<std::int64_t>(bytes, std::int64_t{0x7ff} << 52, value_check);
    case c10::kFloat:
      return all_below<std::int32_t>(bytes, 0x7f800000, value_check);
    case c10::kBFloat16:
      return all_below<std::int16_t>(bytes, 0x7f80, value_check);
    case c10::kHalf:
      return all_below<std::int16_t>(bytes, 0x7c00, value_check);
    default:
      return true;
  }
}

}  // namespace heddle::checkpoint
