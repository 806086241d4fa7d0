#pragma once

namespace heddle {

/// Whether this thread is inside `count_flops`, which sees only LibTorch's operators.
bool is_counting_flops();

}  // namespace heddle
