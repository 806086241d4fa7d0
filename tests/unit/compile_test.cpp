// What a compiled function may do to tensors, and what becomes of one that does more.

#include <ATen/CPUGeneratorImpl.h>

#include <cstdlib>
#include <random>

#include "support/notices.h"
#include "support/passes.h"
#include "support/scoped_variables.h"
#include "support/training.h"

namespace heddle::testing::compiling {
namespace {

using ::testing::HasSubstr;
using torch::Tensor;

struct UnitCompile : ::testing::Test {
  template <class Function>
  auto strictly(Function function) {
    return fabric.compile(std::move(function), {.strict = true});
  }

  /// Calls the function with 1, 2, 3 and so on, and returns what it says meanwhile.
  std::string notices_of_calls(const std::function<void(const Tensor&)>& function, int calls = 6) const {
    return notices_of(fabric, [&] {
      for (int i = 1; i <= calls; ++i) function(torch::full({2}, static_cast<float>(i)));
    });
  }

  Fabric fabric = launch_job();
};

/// passes_test.cpp has the plans that may round otherwise.
struct UnitCompileExactly : ScopedVariables, UnitCompile {
  UnitCompileExactly() : ScopedVariables(kNoRoundingPasses) {}
};

TEST_F(UnitCompile, RunsTheFunctionOnlyToRecordItEverMoreRarely) {
  std::vector<int> recorded_at;
  int call = 0;
  const auto twice = strictly([&](const Tensor& x) {
    recorded_at.push_back(call);
    return 2 * x;
  });
  for (call = 1; call <= 2000; ++call) ASSERT_EQ(twice(torch::full({}, call)).item<int>(), 2 * call);
  EXPECT_THAT(recorded_at, ::testing::ElementsAre(1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 997, 1994));
  EXPECT_TRUE(contains(twice.explain(), {"aten::mul", "1 operators", "8 bytes"}));
}

TEST_F(UnitCompileExactly, HasAPlanForEachLayoutNumberStringAndTree) {
  using Pair = std::pair<Tensor, std::optional<Tensor>>;
  const auto function = [](const Pair& pair, double factor, const std::string& way) {
    const Tensor x = pair.first.defined() ? pair.first * factor : -pair.second.value();
    return std::map<std::string, std::pair<Tensor, std::int64_t>>{
        {way, {way == "sum" ? x.sum(0) : x.flatten(), x.dim()}}};
  };
  const auto compiled = strictly(function);
  for (int round = 0; round < 6; ++round) {
    const Tensor x = torch::randn({3, 3});
    for (const Pair& pair :
         {Pair(x, {}), Pair({}, x), Pair(x.t(), {}), Pair(x[round % 3], {}), Pair(x.to(torch::kDouble), {})}) {
      for (const char* way : {"sum", "flat"}) {
        const auto [tensor, dims] = compiled(pair, round % 2, way).at(way);
        EXPECT_TRUE(near(tensor, function(pair, round % 2, way).at(way).first, 0));
        EXPECT_EQ(dims, function(pair, round % 2, way).at(way).second);
      }
    }
  }
}

TEST_F(UnitCompile, WritesOnceToArgumentsAndCapturedTensorsAndReadsThemAfresh) {
  Tensor total = torch::zeros({2});
  Tensor factor = torch::ones({});
  const auto add = strictly([&](const Tensor& x) {
    total.add_(x.mul_(factor)[0]);
    total.index_put_({1}, 7.0);
  });
  float expected = 0;
  for (int i = 1; i <= 7; ++i) {
    i % 3 == 0 ? factor = torch::full({}, 1.0 * i) : factor.fill_(i);
    const Tensor x = torch::ones({3}).narrow(0, 1, 2);
    add(x);
    expected += static_cast<float>(i);
    EXPECT_TRUE(near(x, torch::full({2}, 1.0 * i), 0));
    EXPECT_TRUE(near(total, torch::tensor({expected, 7.0F}), 0));
  }
}

TEST_F(UnitCompile, LetsAutogradKnowOfItsWrites) {
  const Tensor saved = torch::ones({2});
  const auto grow = strictly([&] { saved.add_(1); });
  for (int i = 0; i < 6; ++i) {
    const Tensor loss = (saved * torch::ones({2}, torch::requires_grad())).sum();
    grow();
    EXPECT_TRUE(throws<c10::Error>([&] { loss.backward(); }, {"modified by an inplace operation"}));
  }
}

TEST_F(UnitCompile, GivesItsArgumentsTheirGradients) {
  const auto step = strictly([&](const Tensor& x) { fabric.backward(x.requires_grad_().square().sum()); });
  const Tensor x = torch::ones({2});
  for (int i = 1; i <= 7; ++i) {
    step(x);
    EXPECT_TRUE(near(x.grad(), torch::full({2}, 2.0 * i), 0));
  }
  EXPECT_TRUE(throws<UsageError>([&] { step(2 * x); }, {"graph of an argument"}));
}

TEST_F(UnitCompile, DrawsWhatTheFunctionWouldFromEveryGenerator) {
  at::Generator own = at::detail::createCPUGenerator(1);
  const auto function = [&](bool seeds) {
    if (seeds) torch::manual_seed(5);
    std::ignore = torch::rand({1});
    return torch::randn({3}) + torch::randn({3}, own);
  };
  const auto draws = [&](const auto& draw) {
    torch::manual_seed(0);
    own.set_current_seed(1);
    std::vector<Tensor> all(14);
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = draw(i >= 7);
    return all;
  };
  EXPECT_TRUE(all_near(draws(strictly(function)), draws(function), 0));
}

TEST_F(UnitCompileExactly, RunsRecurrentConvolutionalAndAttentionLayersInEveryMode) {
  namespace nn = torch::nn;
  struct Net : nn::Module {
    Tensor forward(const Tensor& ids) {
      Tensor x = std::get<0>(lstm(std::get<0>(gru(table(ids)))));
      const Tensor heads = x.unsqueeze(0);
      x = torch::layer_norm(x + torch::scaled_dot_product_attention(heads, heads, heads)[0], {4});
      return torch::max_pool2d(norm(convolution(x.unsqueeze(1))).relu_(), 2).mean();
    }
    nn::Embedding table = register_module("table", nn::Embedding(9, 4));
    nn::GRU gru = register_module("gru", nn::GRU(4, 4));
    nn::LSTM lstm = register_module("lstm", nn::LSTM(4, 4));
    nn::Conv2d convolution = register_module("convolution", nn::Conv2d(1, 2, 2));
    nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(2));
  };
  const auto model = fabric.setup(Net());
  const auto gradients = [&](const Tensor& ids) {
    model->zero_grad();
    fabric.backward(model(ids));
    return gradients_of(model->parameters());
  };
  const auto compiled = strictly(gradients);
  const auto infer = strictly([&](const Tensor& ids) { return model(ids); });
  for (int i = 0; i < 7; ++i) {
    const Tensor ids = torch::randint(9, {5, 3});
    const std::vector<Tensor> expected = gradients(ids);
    EXPECT_TRUE(all_near(compiled(ids), expected, 0));
    const c10::InferenceMode inference;
    EXPECT_TRUE(near(infer(ids), model(ids), 0));
  }
}

/// A program of views, in-place writes, broadcasts and casts, which `seed` chooses.
std::vector<Tensor> random_program(unsigned seed, const Tensor& argument, const Tensor& captured) {
  std::mt19937 random(seed);
  std::vector<Tensor> pool = {argument, captured};
  const auto any = [&] { return pool[random() % pool.size()]; };
  for (int i = 0; i < 30; ++i) {
    const Tensor a = any();
    const Tensor b = any();
    const auto row = static_cast<std::int64_t>(random() % 4);
    const std::array<std::function<Tensor()>, 12> steps = {
        [&] { return a.t(); },
        [&] { return a.clone().t_(); },
        [&] { return a + b[row]; },
        [&] { return (a * b.select(1, row).unsqueeze(1)).tanh(); },
        [&] { return a.to(row < 2 ? torch::kDouble : torch::kBFloat16); },
        [&] { return a.to(torch::kFloat).mm(b.to(torch::kFloat)).sigmoid(); },
        [&] { return a.mul_(0.5).add_(b.clone()); },
        [&] { return a[row].copy_(b.sum(1).cos()).expand({4, 4}).contiguous(); },
        [&] { return torch::where(a > b, a, 0.25); },
        [&] { return torch::cat({a.narrow(0, 0, 1), b.slice(0, 1)}).reshape({2, 8}).view({4, 4}); },
        [&] { return a.index({b.argmax(0)}); },
        [&] {
          Tensor out = torch::empty({0}, a.options());
          return torch::sin_out(out, a);
        },
    };
    pool.push_back(steps[random() % steps.size()]());
  }
  return {any(), any(), pool.back()};
}

TEST_F(UnitCompileExactly, RandomProgramsGiveTheSameResultsAndWrites) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    const Tensor captured = torch::randn({4, 4});
    const Tensor twin = captured.clone();
    const auto compiled = strictly([&](const Tensor& x) { return random_program(seed, x, captured); });
    for (int call = 0; call < 6; ++call) {
      const Tensor x = torch::randn({4, 4});
      const Tensor y = x.clone();
      ASSERT_TRUE(all_near(compiled(x), random_program(seed, y, twin), 0)) << seed << "\n" << compiled.explain();
      ASSERT_TRUE(all_near({x, captured}, {y, twin}, 0)) << seed;
    }
  }
}

TEST_F(UnitCompile, ThrowsIfACapturedNumberBranchOrTensorChanges) {
  double factor = 0.5;
  const std::array tensors = {torch::ones({2}), torch::ones({2})};
  std::size_t index = 0;
  bool negates = false;
  const auto function = strictly([&](const Tensor& x) { return (negates ? -x : x) * factor + tensors[index]; });
  const auto call = [&] { return function(torch::ones({2})); };
  call();
  factor = 0.1;
  EXPECT_TRUE(throws<UsageError>(call, {"compile_test.cpp", "aten::mul", "0.5", "0.1", "tensor argument"}));
  EXPECT_TRUE(near(call(), torch::full({2}, 1.1)));
  index = 1;
  EXPECT_TRUE(throws<UsageError>(call, {"another tensor Float[2]"}));
  call();
  negates = true;
  EXPECT_TRUE(throws<UsageError>(call, {"aten::neg"}));

  std::array means = {RunningMean(fabric), RunningMean(fabric)};
  const auto add = strictly([&](const Tensor& x) { means[index].add(x); });
  add(tensors[0]);
  index = 0;
  EXPECT_TRUE(throws<UsageError>([&] { add(tensors[0]); }, {"another scheduler or RunningMean"}));
}

TEST_F(UnitCompile, RunsAsWrittenWhatNoPlanCouldDo) {
  const Tensor count = torch::zeros({});
  const Tensor lone = torch::ones({2}, torch::requires_grad());
  const auto expect = [&](const std::string& cause, const std::function<Tensor(const Tensor&)>& body) {
    SCOPED_TRACE(cause);
    const auto function = [&](const Tensor& x) {
      count.add_(1);
      return body(x);
    };
    const auto compiled = fabric.compile(function);
    const auto compare = [&](const Tensor& x) { EXPECT_TRUE(near(compiled(x), body(x), 0)); };
    count.zero_();
    EXPECT_TRUE(is_one_notice(notices_of_calls(compare), {"compile_test.cpp", "as written", cause}));
    EXPECT_THAT(compiled.explain(), HasSubstr(cause));
    EXPECT_TRUE(throws<UsageError>([&] { strictly(function)(torch::ones({2})); }, {cause}));
    EXPECT_EQ(count.item<int>(), 6);
  };
  expect(".item()", [](const Tensor& x) { return x * x[0].item<float>(); });
  expect("depends on data", [](const Tensor& x) { return x.index({x > 2}); });
  expect("raw pointers", [](const Tensor& x) {
    Tensor y = torch::empty_like(x);
    std::copy_n(x.data_ptr<float>(), 2, y.data_ptr<float>());
    return y;
  });
  expect("raw pointers", [](const Tensor& x) {
    Tensor y = 2 * x;
    y.data_ptr<float>()[1] *= 1.001F;
    return y.sum();
  });
  expect("from_blob", [](const Tensor& x) {
    std::vector<float> values = {3, 4};
    return x * torch::from_blob(values.data(), {2});
  });
  expect("sparse", [](const Tensor& x) { return x.to_sparse().to_dense(); });
  expect("autograd graph", [&](const Tensor& x) { return x * lone; });
  expect("no set-up model", [&](const Tensor& x) {
    lone.mutable_grad().reset();
    fabric.backward((x * lone).sum());
    return lone.grad();
  });
  expect("number", [&](const Tensor& x) { return x * fabric.all_reduce(2, Reduce::kSum); });
}

TEST_F(UnitCompile, UndoesARawWriteToACapturedTensor) {
  const Tensor state = torch::zeros({2});
  const auto function = fabric.compile([&](const Tensor& x) {
    Tensor sum = x + state;
    state.data_ptr<float>()[0] += 1;
    return sum;
  });
  EXPECT_TRUE(is_one_notice(notices_of_calls(function), {"raw pointer"}));
  EXPECT_EQ(state[0].item<int>(), 6);
}

TEST_F(UnitCompile, AdvancesOnceWhatTheFunctionAssignsTo) {
  Tensor state;
  const auto expect_sum = [&](Tensor first, const std::function<void(const Tensor&)>& add,
                              const char* cause = "assigns") {
    state = std::move(first);
    EXPECT_TRUE(is_one_notice(notices_of_calls(fabric.compile(add)), {cause}));
    EXPECT_TRUE(near(state, torch::full({2}, 21.0), 0));
  };
  expect_sum(torch::zeros({2}), [&](const Tensor& x) { state = state + x; });
  expect_sum(torch::zeros({}), [&](const Tensor& x) { state = state + x; });
  expect_sum({}, [&](const Tensor& x) { state = state.defined() ? state + x : x; });
  expect_sum(torch::zeros({2}), [&](const Tensor& x) { state.set_data(state + x); });
  expect_sum(torch::zeros({2}), [&](const Tensor& x) { state = state + x[0].item<float>(); }, ".item()");
  const auto refused = [&](const Tensor& x) {
    state = state.defined() ? state + x : x;
    fabric.barrier();
  };
  expect_sum(torch::zeros({2}), refused, "barrier");
  const auto reads_a_collective = [&](const Tensor& x) {
    state = state + x;
    std::ignore = fabric.all_reduce(x, Reduce::kSum).sum().item<float>();
  };
  expect_sum(torch::zeros({2}), reads_a_collective, ".item()");
  state.reset();
  EXPECT_TRUE(throws<UsageError>([&] { fabric.compile(refused)(torch::ones({2})); }, {"barrier", "advanced"}));

  const auto by_reference = fabric.compile([](Tensor& sum, const Tensor& x) { sum = sum + x; });
  state = torch::zeros({2});
  EXPECT_TRUE(
      is_one_notice(notices_of_calls([&](const Tensor& x) { by_reference(state, x); }), {"assigns to an argument"}));
  EXPECT_TRUE(near(state, torch::full({2}, 21.0), 0));
}

TEST_F(UnitCompile, GivesAnAssignedVariableWhatFollowsTheRealStep) {
  const auto model = fabric.setup(torch::nn::Linear(torch::nn::LinearOptions(2, 1).bias(false)));
  auto sgd = fabric.setup(torch::optim::SGD(model->parameters(), 1.0));
  const Tensor start = model->parameters()[0].detach().clone();
  Tensor latest;
  const auto step = fabric.compile([&](const Tensor& x) {
    sgd.zero_grad();
    fabric.backward(model(x).sum());
    sgd.step();
    latest = model->parameters()[0].detach().clone();
  });
  for (int i = 1; i <= 4; ++i) {
    step(torch::ones({2}));
    EXPECT_TRUE(near(latest, start - i));
  }
}

TEST_F(UnitCompile, AllowsACacheThatIsFilledOnce) {
  Tensor cache;
  const auto function = strictly([&](const Tensor& x) {
    if (!cache.defined()) cache = torch::arange(2.0);
    return x + cache;
  });
  EXPECT_EQ(notices_of_calls([&](const Tensor& x) { EXPECT_TRUE(near(function(x), x + torch::arange(2.0), 0)); }), "");
  EXPECT_THAT(function.explain(), ::testing::Not(HasSubstr("arange")));
}

TEST_F(UnitCompile, AllowsACacheForEachLength) {
  std::map<std::int64_t, Tensor> masks;
  const auto function = strictly([&](const Tensor& x) {
    Tensor& mask = masks[x.size(0)];
    if (!mask.defined()) mask = torch::ones_like(x).index_put_({0}, 0.0);
    return (x * mask).sum();
  });
  for (int call = 0; call < 20; ++call) EXPECT_EQ(function(torch::ones({1 + (call % 3)})).item<int>(), call % 3);
}

struct Weighted {
  Tensor values;
  double weight;
};
auto tensors(Weighted& weighted) { return std::tie(weighted.values); }

TEST_F(UnitCompile, DoesNotFixWhatItCannotSeeOfItsArguments) {
  const auto scale = fabric.compile([](const Weighted& given) { return given.values * given.weight; });
  const auto call = [&](const Tensor& x) { EXPECT_TRUE(near(scale(Weighted{x, x[0].item<double>()}), x * x)); };
  EXPECT_TRUE(is_one_notice(notices_of_calls(call), {"does not name"}));

  const auto compare = strictly([](const Tensor& x, const Tensor& y, const std::optional<Tensor>&, torch::Device) {
    return x.is_same(y) ? x : -x;
  });
  const Tensor one = torch::ones({});
  for (int i = 0; i < 12; ++i)
    EXPECT_EQ(compare(one, i % 2 == 0 ? one : one.clone(), std::nullopt, fabric.device()).item<int>(),
              i % 2 == 0 ? 1 : -1);
}

TEST_F(UnitCompileExactly, HasAPlanForLibTorchsTransformer) {
  const auto model = fabric.setup(torch::nn::TransformerEncoderLayer(
      torch::nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(8).dropout(0)));
  const auto gradients = [&](const Tensor& x) {
    model->zero_grad();
    fabric.backward(model(x).exp().mean());
    return gradients_of(model->parameters());
  };
  const auto compiled = strictly(gradients);
  for (int i = 0; i < 7; ++i) {
    const Tensor x = torch::randn({3, 2, 8});
    EXPECT_TRUE(all_near(compiled(x), gradients(x), 0));
  }
}

TEST_F(UnitCompile, PassesOnTheFunctionsOwnExceptionAndKeepsItsChanceOfAPlan) {
  const Tensor table = torch::arange(3.0);
  const auto look_up = fabric.compile([&](const Tensor& ids) { return table.index_select(0, ids); });
  for (int i = 0; i < 6; ++i) {
    EXPECT_TRUE(throws<c10::Error>([&] { look_up(torch::full({1}, 5)); }, {"out of range"}));
    EXPECT_EQ(look_up(torch::full({1}, 2)).item<int>(), 2);
  }
  EXPECT_THAT(look_up.explain(), HasSubstr("aten::index_select"));
}

TEST_F(UnitCompile, FollowsAnOptimizerAndASchedulerThatAreReplaced) {
  const auto model = fabric.setup(torch::nn::Linear(torch::nn::LinearOptions(2, 1).bias(false)));
  const Tensor start = model->parameters()[0].detach().clone();
  std::unique_ptr<torch::optim::Optimizer> sgd;
  std::unique_ptr<lr::Scheduler> scheduler;
  const auto step = strictly([&](const Tensor& x) {
    sgd->zero_grad();
    fabric.backward(model(x).sum());
    sgd->step();
    scheduler->step();
  });
  for (int round = 0; round < 4; ++round) {
    if (round % 2 == 0)
      sgd = std::make_unique<Optimizer<torch::optim::SGD>>(fabric.setup(torch::optim::SGD(model->parameters(), 1.0)));
    sgd->param_groups()[0].options().set_lr(1);
    scheduler = std::make_unique<lr::Scheduler>(*sgd, [](std::int64_t done) { return 1.0 * done; });
    for (int i = 0; i < 7; ++i) step(torch::ones({2}));
  }
  EXPECT_TRUE(near(model->parameters()[0], start - (4 * 21), 1e-4));
}

TEST_F(UnitCompile, SaysOnceThatItKeepsRecording) {
  const auto scale = strictly([](const Tensor& x, int factor) { return x * factor; });
  int factor = 0;
  EXPECT_TRUE(is_one_notice(notices_of_calls([&](const Tensor& x) { scale(x, ++factor); }, 100), {"again and again"}));
}

TEST_F(UnitCompile, IsSeenThroughByAnEnclosingFunctionAndCanBeSwitchedOff) {
  const auto inner = strictly([](const Tensor& x) { return x.exp(); });
  const auto outer = strictly([&](const Tensor& x) { return inner(x) + 1; });
  EXPECT_TRUE(near(outer(torch::zeros({})), torch::full({}, 2.0)));
  EXPECT_THAT(outer.explain(), HasSubstr("aten::exp"));

  setenv("HEDDLE_COMPILE", "0", 1);  // NOLINT(concurrency-mt-unsafe)
  int calls = 0;
  const auto written = strictly([&] { ++calls; });
  unsetenv("HEDDLE_COMPILE");  // NOLINT(concurrency-mt-unsafe)
  for (int i = 0; i < 6; ++i) written();
  EXPECT_EQ(calls, 6);
}

}  // namespace
}  // namespace heddle::testing::compiling
