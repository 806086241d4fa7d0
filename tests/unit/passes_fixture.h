#pragma once

#include <numeric>
#include <random>

#include "cpu/product_block.h"
#include "cpu/tunings.h"
#include "support/job.h"
#include "support/passes.h"
#include "support/training.h"

namespace heddle::testing::passes {

using ::testing::HasSubstr;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

struct UnitPasses : ::testing::Test {
  UnitPasses() { torch::manual_seed(0); }
  ~UnitPasses() override {
    use_kernels_of(Tunings());
    limit_product_lanes(16);
  }

  /// Compares results and writes on new arguments, and returns the text of the plan with all passes.
  std::string expect_as_written(const std::function<Tensors(const Tensors&)>& function,
                                const std::function<Tensors()>& draw, double share) {
    using enum Tuning;
    std::string text;
    // The last two passes only place what kernels make.
    for (const std::vector<Tuning>& passes : std::vector<std::vector<Tuning>>{
             {kChannelsLast},
             {kSiblingProducts},
             {kDirectKernels},
             {kFusion},
             {kFusion, kInPlace},
             {kFusion, kDirectKernels, kArena},
             {kChannelsLast, kSiblingProducts, kDirectKernels, kWinograd, kFusion, kInPlace, kArena}}) {
      const Tensors given = draw();
      Tensors copies(given.size());
      std::ranges::transform(given, copies.begin(), [](const Tensor& each) { return each.clone(); });
      use_kernels_of(Tunings(std::accumulate(passes.begin(), passes.end(), 0U, [](auto bits, Tuning each) {
        return bits | (1U << static_cast<unsigned>(each));
      })));
      const auto compiled = fabric.compile(function, {.strict = true});
      const Tensors actual = compiled(given);
      const Tensors expected = function(copies);
      text = compiled.explain();
      EXPECT_TRUE(all_within(actual, expected, share)) << text;
      EXPECT_TRUE(all_within(given, copies, share)) << text;
      if (HasFailure()) break;
    }
    return text;
  }

  /// The output, and the gradient of each floating argument.
  static auto with_gradients(const std::function<Tensor(const Tensors&)>& forward) {
    return [forward](const Tensors& given) {
      Tensors inputs;
      Tensors learned;
      for (const Tensor& each : given) {
        inputs.push_back(each.detach().requires_grad_(each.is_floating_point()));
        if (each.is_floating_point()) learned.push_back(inputs.back());
      }
      const Tensor output = forward(inputs);
      const Tensor seed = (torch::arange(output.numel()) % 5 - 2).view_as(output).to(output.dtype());
      Tensors results = torch::autograd::grad({output}, learned, {seed + (output.dim() == 0 ? 3 : 0)});
      results.push_back(output.detach());
      return results;
    };
  }

  std::int64_t up_to(std::int64_t most) { return 1 + static_cast<std::int64_t>(random() % most); }

  Fabric fabric = launch_job();
  std::mt19937 random{0};
};

}  // namespace heddle::testing::passes
