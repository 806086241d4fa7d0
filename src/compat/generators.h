#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>

namespace heddle {

/// The one that `torch::manual_seed` seeds.
inline const at::Generator& default_cpu_generator() { return at::detail::getDefaultCPUGenerator(); }

/// It draws what the default one would after `torch::manual_seed(seed)`.
inline at::Generator make_cpu_generator(std::uint64_t seed) { return at::detail::createCPUGenerator(seed); }

}  // namespace heddle
