// Each rerouted operator against LibTorch's own in fp64, over seeded shapes, strides and dtypes.

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <random>

#include "cpu/product_block.h"
#include "cpu/tunings.h"
#include "optim/fused.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/scoped_variables.h"

namespace heddle::testing {
namespace {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Operation = std::function<Tensors(const Tensors&)>;

class UnitKernels : public ::testing::Test {
 protected:
  void SetUp() override { torch::manual_seed(0); }
  void TearDown() override {
    use_kernels_of(Tunings());
    limit_product_lanes(16);
  }

  static void use(std::initializer_list<Tuning> tunings) {
    std::uint32_t bits = 0;
    for (const Tuning each : tunings) bits |= 1U << static_cast<unsigned>(each);
    use_kernels_of(Tunings(bits));
  }

  std::int64_t up_to(std::int64_t most) { return 1 + static_cast<std::int64_t>(random_() % most); }
  bool one_in(std::int64_t count) { return up_to(count) == 1; }
  torch::ScalarType any_dtype() { return one_in(3) ? torch::kBFloat16 : torch::kFloat; }

  /// Contiguous, transposed, part of a wider tensor, with gaps, or expanded.
  Tensor draw(std::vector<std::int64_t> sizes, torch::ScalarType dtype = torch::kFloat) {
    const std::int64_t last = sizes.back();
    const std::int64_t layout = up_to(sizes.size() > 1 ? 8 : 7);
    if (layout == 8) {
      std::swap(sizes.back(), sizes[sizes.size() - 2]);
      return torch::randn(sizes).to(dtype).mT();
    }
    sizes.back() = layout == 1 || layout == 2 ? (2 * last) + 1 : last;
    const Tensor whole = torch::randn(sizes).to(dtype);
    if (layout == 1) return whole.narrow(-1, 1, last);
    if (layout == 2) return whole.slice(-1, 1, std::nullopt, 2);
    return layout == 3 && one_in(3) ? whole.narrow(0, 0, 1).expand(sizes) : whole;
  }

  /// The outputs, then the gradient of each input that requires one.
  static Tensors results_of(const Operation& operation, const Tensors& given, const Tensor& gradient, bool in_fp64) {
    Tensors inputs;
    Tensors learned;
    for (const Tensor& input : given) {
      inputs.push_back(!input.defined() ? input : in_fp64 ? input.detach().to(torch::kDouble) : input.detach());
      if (input.defined() && input.requires_grad()) learned.push_back(inputs.back().requires_grad_());
    }
    Tensors results = operation(inputs);
    if (learned.empty()) return results;
    for (const Tensor& each : torch::autograd::grad({results[0]}, learned, {gradient.to(results[0].scalar_type())}))
      results.push_back(each);
    return results;
  }

  /// As near to the exact result as LibTorch is, in the same dtype, and laid out as its results are.
  void expect_libtorchs_results(std::initializer_list<Tuning> tunings, const Operation& operation,
                                const Tensors& inputs) {
    use({});
    const Tensor first = operation(inputs)[0];
    const Tensor gradient = draw(first.sizes().vec(), first.scalar_type());
    const Tensors exact = results_of(operation, inputs, gradient, /*in_fp64=*/true);
    const Tensors plain = results_of(operation, inputs, gradient, /*in_fp64=*/false);
    use(tunings);
    const Tensors tuned = results_of(operation, inputs, gradient, /*in_fp64=*/false);
    const double rounding = first.scalar_type() == torch::kFloat ? 3e-6 : 1.0 / 64;
    bool differs = false;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const double plain_error = (plain[i] - exact[i]).abs().max().item<double>();
      const double size = std::max(exact[i].abs().max().item<double>(), 1.0);
      EXPECT_TRUE(near(tuned[i], exact[i], std::max(4 * plain_error, rounding * size))) << "result " << i;
      EXPECT_EQ(tuned[i].dtype(), plain[i].dtype());
      differs = differs || !tuned[i].equal(plain[i]);
      for (std::int64_t dim = 0; dim < plain[i].dim(); ++dim) {
        EXPECT_TRUE(plain[i].size(dim) == 1 || tuned[i].stride(dim) == plain[i].stride(dim))
            << "result " << i << ": " << tuned[i].strides() << " for " << plain[i].strides();
      }
    }
    rounded_otherwise_ += differs ? 1 : 0;
  }

  Tensor learned(const Tensor& tensor) { return tensor.detach().requires_grad_(!one_in(5)); }

  /// Shows that the cases reached the kernel.
  int rounded_otherwise_ = 0;

 private:
  std::mt19937 random_{0};
};

TEST_F(UnitKernels, ProductsMatchLibTorch) {
  for (int trial = 0; trial < 300; ++trial) {
    const std::int64_t most = one_in(3) ? 300 : one_in(2) ? 70 : 9;
    const auto [rows, depth, columns, count] = std::array{up_to(most), up_to(most), up_to(most), up_to(4)};
    SCOPED_TRACE(c10::str("trial ", trial, ": ", rows, " x ", depth, " x ", columns));
    limit_product_lanes(16 >> (trial / 3 % 3));
    const auto dtype = one_in(10) ? torch::kBFloat16 : torch::kFloat;
    const Tensors matrices = {learned(draw({rows, depth}, dtype)), learned(draw({depth, columns}, dtype))};
    const std::array<std::vector<std::int64_t>, 5> addends = {
        {{columns}, {rows, columns}, {1, columns}, {rows, 1}, {1}}};
    const auto [beta, alpha] = one_in(6) ? std::pair(0.5, 2.0) : std::pair(1.0, 1.0);
    const auto expect = [&](const Operation& operation, const Tensors& inputs) {
      expect_libtorchs_results({Tuning::kProducts}, operation, inputs);
    };
    if (trial % 3 == 0) expect([](const Tensors& in) { return Tensors{in[0].mm(in[1])}; }, matrices);
    if (trial % 3 == 1) {
      expect([b = beta, a = alpha](const Tensors& in) { return Tensors{in[2].addmm(in[0], in[1], b, a)}; },
             {matrices[0], matrices[1], learned(draw(addends[up_to(5) - 1], dtype))});
    }
    if (trial % 3 == 2) {
      expect([](const Tensors& in) { return Tensors{in[0].bmm(in[1])}; },
             {learned(draw({count, rows, depth}, dtype)), learned(draw({count, depth, columns}, dtype))});
    }
  }
  EXPECT_GT(rounded_otherwise_, 30);
}

TEST_F(UnitKernels, LargeProductsMatchLibTorch) {
  for (int trial = 0; trial < 8; ++trial) {
    const std::int64_t rows = (trial % 2 == 0 ? 500 : 1020) + up_to(40);
    const auto [depth, columns] = std::array{740 + up_to(60), 740 + up_to(60)};
    const auto operation = [&](const Tensors& in) {
      return Tensors{in[2].addmm(in[0], in[1]), in[0].unsqueeze(0).bmm(in[1].unsqueeze(0))};
    };
    expect_libtorchs_results({Tuning::kProducts}, operation,
                             {draw({rows, depth}), draw({depth, columns}), draw({columns})});
  }
}

TEST_F(UnitKernels, ProductsAreTheSameToTheBitOnAnyNumberOfThreads) {
  use({Tuning::kProducts});
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  for (const std::int64_t times : {1, 4}) {
    const Tensor left = draw({203 * times, 300 * times});
    const Tensor right = draw({300 * times, 150 * times});
    at::set_num_threads(1);
    const Tensor alone = left.mm(right);
    at::set_num_threads(3);
    EXPECT_TRUE(left.mm(right).equal(alone));
    EXPECT_TRUE(left.narrow(0, 0, 50).mm(right).equal(alone.narrow(0, 0, 50)));
  }
}

TEST_F(UnitKernels, ProductsAfterAReluMatchLibTorchOnAnyNumberOfThreads) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  for (int trial = 0; trial < 24; ++trial) {
    const auto [rows, depth, columns] = std::array{63 + up_to(300), 63 + up_to(300), 127 + up_to(600)};
    SCOPED_TRACE(c10::str("trial ", trial, ": ", rows, " x ", depth, " x ", columns));
    limit_product_lanes(trial % 2 == 0 ? 16 : 8);
    const Tensors inputs = {learned(draw({rows, depth})), learned(draw({depth, columns}))};
    const auto operation = [](const Tensors& in) { return Tensors{in[0].relu().mm(in[1])}; };
    at::set_num_threads(1);
    expect_libtorchs_results({Tuning::kProducts}, operation, inputs);
    const Tensor alone = operation(inputs)[0];
    at::set_num_threads(2 + (trial % 3));
    EXPECT_TRUE(operation(inputs)[0].equal(alone));
  }
}

TEST_F(UnitKernels, ProductsKeepLibTorchsErrorsAndSpecialValues) {
  use({Tuning::kProducts});
  EXPECT_TRUE(throws<c10::Error>([] { torch::ones({2, 3}).mm(torch::ones({4, 2})); }, {"cannot be multiplied"}));
  EXPECT_TRUE(throws<c10::Error>([] { torch::ones({2, 2}).mm(torch::ones({2, 2}, torch::kDouble)); }, {"dtype"}));
  EXPECT_TRUE(near(torch::ones({2, 0}).mm(torch::ones({0, 3})), torch::zeros({2, 3}), 0));
  EXPECT_TRUE(torch::full({2, 2}, INFINITY).mm(torch::zeros({2, 2})).isnan().all().item<bool>());
  EXPECT_TRUE(near(torch::eye(3).to_sparse().mm(torch::ones({3, 2})), torch::ones({3, 2}), 0));
  EXPECT_TRUE(near(torch::_neg_view(torch::eye(2)).mm(torch::ones({2, 2})), -torch::ones({2, 2}), 0));
}

TEST_F(UnitKernels, AttentionMatchesLibTorch) {
  for (int trial = 0; trial < 100; ++trial) {
    const auto [samples, heads, queries, keys, width] = std::array{up_to(3), up_to(3), up_to(70), up_to(70), up_to(40)};
    SCOPED_TRACE(c10::str("trial ", trial));
    const auto dtype = any_dtype();
    const bool is_causal = one_in(3);
    std::optional<Tensor> mask;
    if (!is_causal && one_in(2)) {
      mask = torch::rand({one_in(2) ? samples : 1, 1, queries, keys}) < 0.7;
      mask->select(2, 0).fill_(false);  // a query that may see nothing
    }
    const std::optional<double> scale = one_in(3) ? std::optional(0.2) : std::nullopt;
    const auto operation = [&](const Tensors& in) {
      return Tensors{at::scaled_dot_product_attention(in[0], in[1], in[2], mask, 0, is_causal, scale)};
    };
    expect_libtorchs_results(
        {Tuning::kAttention}, operation,
        {learned(draw({samples, queries, heads, width}, dtype).transpose(1, 2)),
         learned(draw({samples, heads, keys, width}, dtype)), learned(draw({samples, heads, keys, width}, dtype))});
  }
  EXPECT_GT(rounded_otherwise_, 20);
}

TEST_F(UnitKernels, AdamPassesOverWeightsThatNeverHadAGradientOnlyWhereThatChangesNothing) {
  using Options = torch::optim::AdamOptions;
  for (const Options& options : {Options(0.1), Options(0.1).weight_decay(0.5), Options(0.1).eps(0)}) {
    use({Tuning::kAdam});
    const Tensors weights = {torch::ones({300, 50}), torch::ones({300, 50})};
    torch::optim::Adam fused(Tensors{weights[0]}, options);
    torch::optim::Adam stock(Tensors{weights[1]}, options);
    for (int step = 0; step < 6; ++step) {
      // The square of the second kind is 0, but its average is not.
      const Tensor gradient = (torch::rand({300, 50}) < 0.002) * (step % 2 == 0 ? 1 : 1e-30);
      for (const Tensor& each : weights) each.mutable_grad() = gradient;
      ASSERT_TRUE(fused_adam_step(fused, {}));
      stock.step();
    }
    EXPECT_TRUE(weights[0].allclose(weights[1], 1e-5, 1e-6, /*equal_nan=*/true));
    const auto average = [](torch::optim::Adam& optimizer) {
      return static_cast<torch::optim::AdamParamState&>(*optimizer.state().begin()->second).exp_avg();
    };
    EXPECT_TRUE(average(fused).allclose(average(stock), 1e-4, 0, /*equal_nan=*/true));
  }
}

TEST_F(UnitKernels, ConvolutionsMatchLibTorch) {
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(c10::str("trial ", trial));
    auto [kernel, stride, padding, dilation, map] = std::array<std::array<std::int64_t, 2>, 5>{};
    for (const int axis : {0, 1}) {
      std::tie(kernel[axis], stride[axis], padding[axis], dilation[axis]) =
          std::tuple(up_to(3), up_to(2), up_to(2) - 1, up_to(2));
      map[axis] = std::max<std::int64_t>((dilation[axis] * (kernel[axis] - 1)) - (2 * padding[axis]), 0) + up_to(3);
      // With AVX-512, LibTorch 2.14's own convolution crashes if every window along an axis misses the map.
      const bool misses =
          map[axis] == 1 && (kernel[axis] == 1 ? stride[axis] == 2 : kernel[axis] == 2 && dilation[axis] == 2);
      if (misses && padding[axis] == 1) ++map[axis];
    }
    const std::int64_t groups = one_in(8) ? 2 : 1;
    const auto [samples, channels, outputs] = std::array{up_to(20), up_to(40), groups * up_to(40)};
    const auto dtype = any_dtype();
    Tensor input = draw({samples, groups * channels, map[0], map[1]}, dtype);
    if (one_in(8)) input = input.contiguous(at::MemoryFormat::ChannelsLast);
    const auto operation = [&, steps = std::array{stride, padding, dilation}](const Tensors& in) {
      return Tensors{at::conv2d(in[0], in[1], in[2], steps[0], steps[1], steps[2], groups)};
    };
    expect_libtorchs_results(
        {Tuning::kConvolution}, operation,
        {learned(input), learned(torch::randn({outputs, channels, kernel[0], kernel[1]}).to(dtype)),
         one_in(2) ? learned(draw({outputs}, dtype)) : Tensor()});
  }
  EXPECT_GT(rounded_otherwise_, 20);
}

TEST_F(UnitKernels, BatchNormMatchesLibTorch) {
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(c10::str("trial ", trial));
    const std::int64_t channels = up_to(one_in(4) ? 700 : 30);
    std::vector<std::int64_t> sizes = {3 + up_to(20), channels};
    for (std::int64_t dims = up_to(3); dims > 1; --dims) sizes.push_back(up_to(5));
    const bool has_weights = !one_in(4);
    const bool has_statistics = !one_in(4);
    const bool training = !has_statistics || !one_in(6);
    const Tensor input = draw(sizes, has_weights ? any_dtype() : torch::kFloat);
    const auto operation = [&](const Tensors& in) {
      const Tensor mean = has_statistics ? in[3].clone() : Tensor();
      const Tensor variance = has_statistics ? in[4].clone() : Tensor();
      const Tensor output = at::batch_norm(in[0], in[1], in[2], mean, variance, training, 0.1, 1e-2, false);
      return has_statistics ? Tensors{output, mean, variance} : Tensors{output};
    };
    expect_libtorchs_results(
        {Tuning::kBatchNorm}, operation,
        {learned(one_in(4) ? input + 30 : input), has_weights ? learned(draw({channels})) : Tensor(),
         has_weights ? learned(draw({channels})) : Tensor(), torch::randn({channels}), torch::rand({channels})});
  }
  EXPECT_GT(rounded_otherwise_, 20);
}

TEST_F(UnitKernels, MaxPoolingPicksLibTorchsElementsAmongTiesAndNaN) {
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(c10::str("trial ", trial));
    const std::array kernel = {up_to(4), up_to(4)};
    const std::array stride = {up_to(3), up_to(3)};
    const std::array padding = {up_to((kernel[0] / 2) + 1) - 1, up_to((kernel[1] / 2) + 1) - 1};
    const Tensor values = torch::tensor({0.0F, 1.0F, 2.0F, -INFINITY, -INFINITY, NAN});
    const Tensor input =
        values.index({torch::randint(one_in(2) ? 5 : 6, {up_to(6), up_to(20), 3 + up_to(20), 3 + up_to(20)})});
    const auto pool = [&] { return at::max_pool2d_with_indices(input, kernel, stride, padding); };
    use({});
    const auto [expected, expected_places] = pool();
    use({Tuning::kMaxPool});
    const auto [actual, places] = pool();
    EXPECT_TRUE(actual.allclose(expected, 0, 0, /*equal_nan=*/true));
    EXPECT_TRUE(places.equal(expected_places));
  }
}

TEST_F(UnitKernels, AreOffWithoutTuneOrByNameAndPrintNoWarning) {
  ::testing::internal::CaptureStderr();
  Options options = job_options();
  std::ignore = launch(options);
  EXPECT_TRUE(is_in_use(Tuning::kConvolution) && is_in_use(Tuning::kBatchNorm) && is_in_use(Tuning::kAdam));
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  {
    const ScopedVariables some_off("HEDDLE_TUNE_OFF=adam,convolution");
    std::ignore = launch(options);
    EXPECT_TRUE(!is_in_use(Tuning::kConvolution) && is_in_use(Tuning::kBatchNorm) && !is_in_use(Tuning::kAdam));
    const ScopedVariables misspelt("HEDDLE_TUNE_OFF=adam,convolutions");
    EXPECT_TRUE(
        throws<UsageError>([&] { std::ignore = launch(options); }, {"\"convolutions\"", "batch_norm, attention"}));
  }
  options.tune = false;
  std::ignore = launch(options);
  for (const Tuning each :
       {Tuning::kProducts, Tuning::kConvolution, Tuning::kBatchNorm, Tuning::kAttention, Tuning::kAdam})
    EXPECT_FALSE(is_in_use(each));
}

}  // namespace
}  // namespace heddle::testing
