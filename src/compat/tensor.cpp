#include "compat/tensor.h"

#include <ATen/EmptyTensor.h>

namespace heddle {

at::Tensor empty_on_cpu(c10::IntArrayRef sizes, c10::ScalarType dtype) { return at::detail::empty_cpu(sizes, dtype); }

}  // namespace heddle
