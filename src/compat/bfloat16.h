#pragma once

#include <c10/util/BFloat16.h>

namespace heddle {

/// `to = value`, without BFloat16's constructor, which clang leaves undefined when only a cloned function calls it.
[[gnu::always_inline]] inline void store_rounded(c10::BFloat16& to, float value) {
  to.x = c10::detail::round_to_nearest_even(value);
}
[[gnu::always_inline]] inline void store_rounded(float& to, float value) { to = value; }

}  // namespace heddle
