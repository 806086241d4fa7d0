// Optimised plans against their functions as written, with each pass alone and all together.

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "unit/passes_fixture.h"

namespace heddle::testing::passes {
namespace {

/// A program of square matrices, which `seed` chooses. It is continuous, and its values stay small.
Tensors random_program(unsigned seed, Tensors pool, torch::ScalarType other_dtype) {
  std::mt19937 random(seed);
  const std::int64_t n = pool[0].size(0);
  const auto any = [&] { return pool[pool.size() - 1 - (random() % (random() % 3 == 0 ? pool.size() : 2))]; };
  const auto fp32 = [](const Tensor& x) { return x.to(torch::kFloat); };
  for (int i = 0; i < 25; ++i) {
    const Tensor a = any();
    const Tensor b = any();
    const auto row = static_cast<std::int64_t>(random() % n);
    const std::vector<std::function<Tensor()>> steps = {
        [&] { return a.t(); },
        [&] { return (a - b[row]) * 0.5; },
        [&] { return (a * b.select(1, row).unsqueeze(1)).tanh(); },
        [&] { return a.to(other_dtype, false, true); },
        [&] { return a.mul_(0.5).add_(b.clone(), 0.5); },
        [&] { return a.clone().sigmoid_(); },
        [&] { return b.copy_(a.relu()); },
        [&] { return torch::where(fp32(a) > fp32(b), a, b); },
        [&] { return a.masked_fill(a < 0, 0) / (b.abs() + 1); },
        [&] {
          const Tensor old = a.clone();
          a.copy_(b.clone());
          return b.copy_(old);
        },
        [&] {
          const auto halves = a.chunk(2, row % 2);
          halves[0].add_(halves[1].clone()).tanh_();
          halves[1].mul_(halves[0].neg());
          return a.alias();
        },
        [&] {
          a.narrow(1, 1, n - 1).copy_(a.narrow(1, 0, n - 1) * 0.5);
          a[row].zero_();
          return a.abs();
        },
        [&] { return torch::cat({a.narrow(row % 2, 0, 1).exp().tanh(), b.slice(row % 2, 1)}, row % 2); },
        [&] { return torch::stack({a, -b}, row % 3).sum(row % 3) / 2; },
        [&] { return a.sum(0, true).div(n).expand({n, n}).contiguous(); },
        [&] { return torch::addmm(fp32(b)[row], fp32(a), fp32(b)) / n; },
        [&] { return fp32(a).view_as(a).unflatten(0, {2, n / 2}).bmm(fp32(b).expand({2, n, n})).view({n, n}) / n; },
        [&] {
          // The shared matrix changes between its uses.
          const Tensor shared = fp32(b).clone();
          Tensor x = fp32(a).narrow(0, 0, 2);
          for (int step = 0; step < 7; ++step) x = (x.mm(step == 3 ? shared.mul_(-0.5) : shared) / n).tanh();
          return a - x[1];
        },
        [&] {
          Tensor sum = fp32(a).clone();
          for (std::int64_t k = 0; k < 8; ++k) {
            const Tensor product = fp32(a).narrow(1, k % n, 1).mm(fp32(b).narrow(0, k % n, 1));
            sum = row % 2 == 0 ? sum + product : sum.add_(product);
            if (k == row) sum.tanh_();
          }
          return (sum / 8).tanh();
        },
        [&] { return fp32(a).log_softmax(row % 2).exp(); },
        [&] { return torch::zeros_like(a).add_(b.index_select(0, torch::arange(n).flip(0))); },
    };
    pool.push_back(steps[random() % steps.size()]());
  }
  return {any(), any(), pool[random() % pool.size()], pool.back()};
}

TEST_F(UnitPasses, RandomProgramsGiveTheSameResultsAndWrites) {
  for (unsigned seed = 0; seed < 90 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const std::int64_t n = seed % 15 == 0 ? 134 : 2 * up_to(12);
    const auto dtype = std::array{torch::kFloat, torch::kDouble, torch::kFloat, torch::kBFloat16}[seed % 4];
    expect_as_written([=](const Tensors& in) { return random_program(seed, {in[0], in[1], in[1].tanh()}, dtype); },
                      [=] { return Tensors{torch::rand({n, n}) - 0.5, torch::rand({n, n}).t() - 0.5}; },
                      dtype == torch::kBFloat16 ? 0.03 : 1e-5);
  }
}

TEST_F(UnitPasses, KeepTheOrderOfWritesToArgumentsAndCapturesThatShareMemory) {
  const Tensor captured = torch::zeros({4});
  const auto function = fabric.compile(
      [&](const Tensor& x, const Tensor& y) {
        const Tensor before = y * 1;
        captured.add_(1);
        x.mul_(2);
        return before + 100 * y;
      },
      {.strict = true});
  float expected = 0;
  for (int i = 0; i < 6; ++i) {
    const float before = std::exchange(expected, 2 * (expected + 1));
    EXPECT_TRUE(near(function(captured.view({4}), captured.view({4})), torch::full({4}, before + (100 * expected)), 0));
  }
}

TEST_F(UnitPasses, SeeWhatAForeignOperatorWritesWithoutSayingSo) {
  torch::Library library(torch::Library::DEF, "heddle_passes", std::nullopt, __FILE__, __LINE__);
  library.def("double_it", torch::dispatch(c10::DispatchKey::CPU, [](const Tensor& x) { x.mul_(2); }));
  const auto foreign =
      c10::Dispatcher::singleton().findSchemaOrThrow("heddle_passes::double_it", "").typed<void(const Tensor&)>();
  const auto function = [&](const Tensors& in) {
    const Tensor shared = in[0] * 0.5;
    const Tensor before = in[0].mm(shared).mm(shared) + shared;
    foreign.call(shared);
    return Tensors{before.mm(shared) + shared};
  };
  EXPECT_THAT(expect_as_written(function, [] { return Tensors{torch::randn({4, 4})}; }, 1e-5), HasSubstr("double_it"));
}

TEST_F(UnitPasses, CopyTheBitsOfBFloat16AndReadAnyByteAsTruth) {
  const auto function = [](const Tensors& in) {
    const Tensor packed = in[0].view(torch::kBFloat16);
    return Tensors{torch::cat({packed.clone(), packed}).view(torch::kShort),
                   in[0].view(torch::kBool).to(torch::kFloat) * 2};
  };
  expect_as_written(function, [] { return Tensors{torch::arange(-200, 200).to(torch::kShort)}; }, 0);
}

TEST_F(UnitPasses, LeaveToLibTorchWhatItDoesFaster) {
  const auto is_left = [&](const std::function<Tensor(const Tensor&)>& function, at::IntArrayRef sizes) {
    const auto compiled = fabric.compile(function, {.strict = true});
    compiled(torch::ones(sizes));
    return compiled.explain().find("It runs as") == std::string::npos;
  };
  EXPECT_TRUE(is_left([](const Tensor& x) { return x.bmm(x.mT()); }, {4096, 1, 16}));
  EXPECT_TRUE(is_left([](const Tensor& x) { return (x * x.mT()).tanh(); }, {9000, 2, 1}));
  EXPECT_TRUE(is_left([](const Tensor& x) { return x.t().contiguous() * 2; }, {200, 200}));
  EXPECT_FALSE(is_left([](const Tensor& x) { return x.tanh() * 2; }, {200, 200}));
}

TEST_F(UnitPasses, EveryFormulaAndItsGradientMatchLibTorchOnOrdinaryAndSpecialValues) {
  namespace fn = torch::nn::functional;
  using Binary = Tensor (*)(const Tensor&, const Tensor&);
#define HEDDLE_CASE(expression)   \
  std::pair<const char*, Binary>( \
      #expression, [](const Tensor& a, [[maybe_unused]] const Tensor& b) -> Tensor { return expression; })
  const auto cases = {HEDDLE_CASE(a.add(b, 3)),
                      HEDDLE_CASE(a.sub(b, 0.5)),
                      HEDDLE_CASE(torch::rsub(a, 2, 3)),
                      HEDDLE_CASE(a * b),
                      HEDDLE_CASE(a / b),
                      HEDDLE_CASE(a.addcmul(a, b, 2)),
                      HEDDLE_CASE(a.addcdiv(a, b, 2)),
                      HEDDLE_CASE(a.lerp(b, 0.25)),
                      HEDDLE_CASE(a.lerp(b, 0.75)),
                      HEDDLE_CASE(-a.abs()),
                      HEDDLE_CASE(a.sign()),
                      HEDDLE_CASE(a.reciprocal()),
                      HEDDLE_CASE(a.sqrt()),
                      HEDDLE_CASE(a.rsqrt()),
                      HEDDLE_CASE(a.pow(2)),
                      HEDDLE_CASE(a.pow(3)),
                      HEDDLE_CASE(a.pow(-1)),
                      HEDDLE_CASE(a.pow(0.5)),
                      HEDDLE_CASE(a.exp()),
                      HEDDLE_CASE(a.log()),
                      HEDDLE_CASE(a.log1p()),
                      HEDDLE_CASE(a.erf()),
                      HEDDLE_CASE(a.minimum(b)),
                      HEDDLE_CASE(a.maximum(b)),
                      HEDDLE_CASE(a.clamp(-1, 2)),
                      HEDDLE_CASE(a.clamp_min(1)),
                      HEDDLE_CASE(a.clamp_max(1)),
                      HEDDLE_CASE(a.relu()),
                      HEDDLE_CASE(torch::leaky_relu(a, 0.25)),
                      HEDDLE_CASE(torch::hardtanh(a.nan_to_num())),
                      HEDDLE_CASE(a.sigmoid()),
                      HEDDLE_CASE(a.tanh()),
                      HEDDLE_CASE(torch::silu(a)),
                      HEDDLE_CASE(torch::elu(a.nan_to_num(), 2, 0.5, 1.5)),
                      HEDDLE_CASE(fn::selu(a.nan_to_num(0, 9, -9), /*inplace=*/true)),
                      HEDDLE_CASE(torch::gelu(a.clamp(-9, 9))),
                      HEDDLE_CASE(torch::gelu(a.clamp(-9, 9), "tanh")),
                      HEDDLE_CASE(torch::softplus(a.nan_to_num(), 2, 10)),
                      HEDDLE_CASE(torch::mse_loss(a, b, at::Reduction::None) * 1),
                      HEDDLE_CASE(torch::where((a < b).logical_or(a == 1), a, b)),
                      HEDDLE_CASE(a.masked_fill((a <= b).logical_and(a != 0), 2)),
                      HEDDLE_CASE(a * (a > 1).logical_not() * (a >= b))};
#undef HEDDLE_CASE
  const Tensor special =
      torch::tensor({0.0F, 1.0F, -1.0F, 2.0F, 1e-20F, 30.0F, -30.0F, 200.0F, INFINITY, -INFINITY, NAN});
  for (const auto& [name, formula] : cases) {
    for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
      SCOPED_TRACE(c10::str(name, " in ", dtype));
      const Tensors given = {torch::cat({special.repeat(11), 2 * torch::randn({400})}).to(dtype),
                             torch::cat({special.repeat_interleave(11), 2 * torch::randn({400})}).to(dtype)};
      const auto function =
          with_gradients([f = formula](const Tensors& in) { return torch::cat({f(in[0], in[1]), in[1]}); });
      const auto compiled = fabric.compile(function, {.strict = true});
      const Tensors actual = compiled(given);
      const Tensors expected = function(given);
      const double tolerance = dtype == torch::kFloat ? 5e-6 : 0.03;
      for (std::size_t i = 0; i < actual.size(); ++i) {
        const Tensor wrong = ~actual[i].isclose(expected[i], tolerance, tolerance, /*equal_nan=*/true);
        EXPECT_EQ(wrong.sum().item<int>(), 0) << "result " << i << " at " << wrong.nonzero().flatten().slice(0, 0, 4);
      }
      EXPECT_THAT(compiled.explain(), HasSubstr("loop of"));
    }
  }
}

TEST_F(UnitPasses, ElementaryFunctionsAreWithinFourUnitsInTheLastPlace) {
  const Tensor sizes =
      torch::cat({torch::logspace(-44, 38, 40'000), torch::linspace(0, 12, 40'000), torch::linspace(80, 110, 999)});
  const Tensor x = torch::cat({sizes, -sizes});
  const auto all = [](const Tensor& in) {
    return Tensors{in.exp(), in.log(), in.log1p(), in.tanh(), in.erf(), in.clamp_min(-80).sigmoid()};
  };
  const Tensors exact = all(x.to(torch::kDouble));
  const Tensors actual = fabric.compile(all, {.strict = true})(x);
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const Tensor rounded = exact[i].to(torch::kFloat);
    const Tensor unit = rounded.abs().nextafter(torch::tensor(INFINITY)) - rounded.abs();
    const Tensor is_right = ((actual[i] - exact[i]).abs() <= 4 * unit.to(torch::kDouble)) | (actual[i] == rounded) |
                            (actual[i].isnan() & rounded.isnan());
    EXPECT_TRUE(is_right.all().item<bool>()) << "function " << i << " at " << x.index({~is_right}).slice(0, 0, 4);
  }
}

TEST_F(UnitPasses, GeluAndItsSlopeAreAsExactAsLibTorchs) {
  const Tensor x = torch::cat({torch::linspace(-16, 16, 100'001), torch::tensor({-1e30F, 1e30F, 1e-30F})});
  const auto both = [](const Tensor& in) {
    return Tensors{torch::gelu(in) / in.abs().clamp_min(1e-30), torch::gelu_backward(torch::ones_like(in), in)};
  };
  EXPECT_TRUE(all_near(fabric.compile(both, {.strict = true})(x), both(x.to(torch::kDouble)), 3e-7));
}

TEST_F(UnitPasses, ConvolutionsOfSmallIntegersAreExactAtEveryVectorWidthAndThreadCount) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  int direct = 0;
  for (int trial = 0; trial < 60 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    limit_product_lanes(16 >> (trial % 3));
    at::set_num_threads(trial % 10 == 0 ? 3 : 2);
    const std::int64_t groups = trial % 12 == 1 ? 2 : 1;
    const auto [samples, channels, filters] = std::array{
        up_to(trial % 20 == 2 ? 140 : 15), up_to(trial % 4 == 0 ? 80 : 6), groups * up_to(trial % 5 == 0 ? 150 : 20)};
    std::vector<std::int64_t> input = {samples, groups * channels};
    std::vector<std::int64_t> weight = {filters, channels};
    std::array<std::vector<std::int64_t>, 3> steps;  // stride, padding and dilation
    for (int axis = 0; axis < (trial % 6 == 3 ? 1 : 2); ++axis) {
      const auto [kernel, dilation] = std::array{trial % 7 == 0 ? 1 : up_to(4), up_to(2)};
      weight.push_back(kernel);
      steps[0].push_back(trial % 14 == 0 ? 1 : up_to(2));
      steps[1].push_back(up_to(kernel) - 1);
      steps[2].push_back(dilation);
      input.push_back(std::max<std::int64_t>((dilation * (kernel - 1)) - (2 * steps[1].back()), 1) +
                      up_to(trial == 3 ? 300 : 9));
    }
    const auto network = [=](const Tensors& in) {
      Tensor y = torch::convolution(in[0], in[1], trial % 2 == 0 ? in[2] : Tensor(), steps[0], steps[1], steps[2],
                                    false, {0}, groups);
      if (y.dim() == 4) y = torch::max_pool2d(y.relu_(), 2, 2, 1) * 2;
      if (y.dim() == 3) y = torch::max_pool1d(y.relu(), 2, 2, 1);
      return y.flatten(1) + in[2][0];
    };
    const auto draw = [&] {
      return Tensors{torch::randint(-2, 3, input), torch::randint(-2, 3, weight), torch::randint(-2, 3, {filters})};
    };
    const auto as_floats = [&] {
      Tensors all = draw();
      for (Tensor& each : all) each = each.to(torch::kFloat);
      return all;
    };
    direct +=
        expect_as_written(with_gradients(network), as_floats, 0).find("backward to the weight") != std::string::npos
            ? 1
            : 0;
  }
  EXPECT_GT(direct, 25);
}

TEST_F(UnitPasses, WinogradConvolutionsAreExactForSmallIntegersAndWithinRoundingOtherwise) {
  for (int trial = 0; trial < 10 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const std::vector<std::int64_t> padding = {up_to(4) - 1, up_to(3) - 1};
    const std::vector<std::int64_t> input = {trial == 0 ? 1 : 9, 31 + up_to(50), trial == 0 ? 99 : 13 + up_to(4),
                                             13 + up_to(4)};
    const std::vector<std::int64_t> weight = {31 + up_to(50), input[1], 3, 3};
    const bool has_integers = trial < 8;
    const auto values = [&](at::IntArrayRef sizes) {
      return has_integers ? torch::randint(-2, 3, sizes).to(torch::kFloat) : torch::randn(sizes);
    };
    const auto network =
        with_gradients([=](const Tensors& in) { return torch::conv2d(in[0], in[1], in[2], 1, padding); });
    EXPECT_THAT(expect_as_written(
                    network, [&] { return Tensors{values(input), values(weight), values({weight[0]})}; },
                    has_integers ? 0 : 5e-6),
                HasSubstr("Winograd convolution backward to the input"));
  }
}

TEST_F(UnitPasses, ResidualNetworksWithBatchNormMatch) {
  // LibTorch's channels-last BatchNorm sums each thread's pixels in one float, so its error depends on their number.
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  at::set_num_threads(2);
  for (int trial = 0; trial < 16 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const auto [samples, width, side] = std::array{7 + up_to(6), 3 + up_to(30), trial % 4 == 0 ? 1 : 1 + up_to(7)};
    const auto dtype = trial % 4 == 1 ? torch::kBFloat16 : torch::kFloat;
    const auto network = with_gradients([=](const Tensors& in) {
      const Tensor statistics = torch::ones({2, in[0].size(1)});
      const auto normalised = [&](const Tensor& x, bool shifts) {
        return torch::batch_norm(x, in[3], shifts ? in[4] : Tensor(), statistics[0], statistics[1], true, 0.1, 0.1,
                                 false);
      };
      const Tensor x = normalised(torch::conv2d(in[0], in[1], {}, 1, 1), true).tanh();
      Tensor y = normalised(torch::conv2d(x, in[2]), false).add_(x);
      if (trial % 3 == 0) y.narrow(1, 0, 2).mul_(2);
      if (trial % 3 == 1) y = torch::group_norm(y.to(torch::kFloat), 1).to(dtype) + y.flip(3);
      const Tensor pooled =
          torch::avg_pool2d(torch::upsample_nearest2d(y, {2 * y.size(2), 2 * y.size(3)}), 2).mean({2, 3});
      return torch::cat({pooled + in[4], statistics.detach().clone(), x.select(3, 0).select(2, 0)});
    });
    const auto draw = [&, n = samples, c = width, s = side] {
      return Tensors{torch::randn({n, c, s, s}).to(dtype), (torch::randn({c, c, 3, 3}) / 8).to(dtype),
                     (torch::randn({c, c, 1, 1}) / 3).to(dtype), torch::rand({c}), torch::randn({c})};
    };
    EXPECT_THAT(expect_as_written(network, draw, dtype == torch::kFloat ? 2e-5 : 0.05),
                HasSubstr("batch norm's slopes"));
  }
}

TEST_F(UnitPasses, ARecurrentClassifierMatchesAndSharesItsWeightsWork) {
  for (const std::int64_t width : {24, 70}) {
    const auto network = with_gradients([=](const Tensors& in) {
      const Tensor x = torch::embedding(in[1], in[0], /*padding_idx=*/1);
      const Tensor states = std::get<0>(
          torch::gru(x, torch::zeros({1, 9, width}), {in[2], in[3], in[4], in[4]}, true, 1, 0, true, false, false));
      return torch::nll_loss(states.flatten(0, 1).narrow(1, 0, 5).log_softmax(1), in[0].flatten(), {},
                             width == 24 ? at::Reduction::Mean : at::Reduction::Sum, 2);
    });
    const auto draw = [=] {
      return Tensors{torch::randint(5, {40, 9}), torch::randn({5, 6}), torch::randn({3 * width, 6}),
                     torch::randn({3 * width, width}) / 10, torch::randn({3 * width})};
    };
    const std::string text = expect_as_written(network, draw, 1e-5);
    const std::string plan = text.substr(text.find("It runs as"));
    EXPECT_TRUE(contains(plan, {"pack(", "likelihood loss backward", "log-softmax", "embedding backward",
                                c10::str("Float[261, ", width, "]")}));
    EXPECT_THAT(plan, ::testing::Not(HasSubstr("aten::sigmoid")));
  }
}

TEST_F(UnitPasses, AClassThatDoesNotExistIsNamed) {
  const auto loss =
      fabric.compile([](const Tensor& x, const Tensor& y) { return torch::nll_loss(x, y); }, {.strict = true});
  for (int i = 0; i < 5; ++i) EXPECT_EQ(loss(torch::ones({2, 3}), torch::full({2}, 2)).item<float>(), -1);
  for (const int bad : {3, -1})
    EXPECT_TRUE(
        throws<c10::IndexError>([&] { loss(torch::ones({2, 3}), torch::full({2}, bad)); }, {c10::str("Target ", bad)}));
}

TEST_F(UnitPasses, APlanFreesTheOldGradientsBeforeForward) {
  const auto model = fabric.setup(torch::nn::Linear(500, 500));
  const auto step = [&](const Tensor& x) {
    const Tensor scaled = x * 2;
    model->zero_grad();
    fabric.backward(model(scaled.repeat({1000, 1}).mean(0)).sum());
  };
  const auto compiled = fabric.compile(step, {.strict = true});
  const auto peak_of = [&](const auto& function) {
    for (int i = 0; i < 6; ++i) {
      fabric.reset_peak_memory();
      function(torch::ones({500}));
    }
    return static_cast<double>(fabric.memory().peak);
  };
  EXPECT_LT(peak_of(compiled), peak_of(step) + 1e5);
}

TEST_F(UnitPasses, CountFlopsSeesEachProductOnce) {
  const auto product = fabric.compile([](const Tensor& x) { return x.mm(x); }, {.strict = true});
  for (int i = 0; i < 6; ++i) EXPECT_EQ(count_flops([&] { product(torch::ones({3, 3})); }), 2 * 27);
}

}  // namespace
}  // namespace heddle::testing::passes
