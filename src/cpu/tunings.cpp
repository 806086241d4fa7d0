#include "cpu/tunings.h"

#include <ATen/Version.h>
#include <heddle/detail/choice.h>
#include <heddle/error.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <sstream>

#include "base/text.h"
#include "cpu/kernels.h"
#include "cpu/product_block.h"
#include "os/environment.h"

namespace heddle {
namespace {

// In the order of `Tuning`.
constexpr auto kNames = std::to_array<std::string_view>(
    {"threads", "allocator", "products", "convolution", "batch_norm", "attention", "adam", "max_pool", "channels_last",
     "sibling_products", "direct_kernels", "winograd", "fusion", "into_buckets", "in_place", "arena", "device_graphs"});

std::atomic<std::uint32_t> bits_in_use = 0;

}  // namespace

Tunings Tunings::suited_to_this_host() {
  Tunings tunings((1U << kNames.size()) - 1);
  std::istringstream list(read_variable("HEDDLE_TUNE_OFF").value_or(""));
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    name.erase(name.find_last_not_of(' ') + 1);
    const auto* found = std::ranges::find(kNames, name);
    if (found == kNames.end()) {
      throw UsageError(concat("[options] HEDDLE_TUNE_OFF names \"", name, "\". It takes any of: ", join(kNames), "."));
    }
    tunings.remove(static_cast<Tuning>(found - kNames.begin()));
  }
  if (!blas_leaves_avx512_unused()) tunings.remove(Tuning::kProducts);
  return tunings;
}

void use_kernels_of(Tunings tunings) {
  static std::once_flag registered;
  if (tunings.bits() != 0) {
    std::call_once(registered, [] {
      reroute_products();
      reroute_convolution();
      reroute_batch_norm();
      reroute_attention();
      reroute_max_pool();
      // ATEN_CPU_CAPABILITY then limits LibTorch's vectors and these alike.
      if (at::get_cpu_capability() == "AVX2") limit_product_lanes(8);
    });
  }
  bits_in_use = tunings.bits();
}

Tunings tunings_in_use() { return Tunings(bits_in_use.load(std::memory_order_relaxed)); }

bool is_in_use(Tuning tuning) { return tunings_in_use().has(tuning); }

}  // namespace heddle
