// What a replayed device graph must not freeze. compiled_test.cpp has whole steps, which replay on a device too.

#include "support/host_device.h"
#include "support/notices.h"
#include "support/twin_loops.h"

namespace heddle::testing::device_graphs {
namespace {

using torch::Tensor;

constexpr int kCalls = 10;

HEDDLE_NEEDS(DeviceGraphs, kOneStrategy, kAccelerator);

struct DeviceGraphs : ::testing::Test {
  /// Calls the function and its plan in turn, from the same random state.
  template <class Function, class Draw>
  void expect_as_written(const Function& function, const Draw& draw) {
    const auto compiled = fabric.compile(function, {.strict = true});
    std::vector<Tensor> actual;
    std::vector<Tensor> expected;
    const std::int64_t replays = host_device::graph_replays();
    const auto loop = [&] {
      for (int call = 0; call < kCalls; ++call) {
        const Tensor x = draw(call);
        fabric.seed(call);
        actual.push_back(compiled(x));
        actual.push_back(torch::rand({2}, fabric.device()));
        fabric.seed(call);
        expected.push_back(function(x));
        expected.push_back(torch::rand({2}, fabric.device()));
      }
    };
    EXPECT_EQ(notices_of(fabric, loop), "");
    EXPECT_TRUE(all_near(actual, expected, 0));
    EXPECT_THAT(compiled.explain(), ::testing::HasSubstr("device graph of"));
    EXPECT_TRUE(fabric.device().is_cuda() || host_device::graph_replays() >= replays + kCalls - 3);
  }

  [[nodiscard]] Tensor filled(double value) const { return torch::full({3}, value, fabric.device()); }

  Fabric fabric = launch_job();
};

TEST_F(DeviceGraphs, ReadArgumentsCapturesAndTheGeneratorAfreshAndLeaveOldResultsAlone) {
  const Tensor factor = filled(1);
  expect_as_written([&](const Tensor& x) { return (x.t() * factor + torch::randn_like(factor)).tanh() + 1; },
                    [&](int call) {
                      factor.fill_(0.1 * call);
                      return torch::randn({3, 8}, fabric.device()).narrow(1, call % 4, 2);
                    });
}

TEST_F(DeviceGraphs, LeaveANumberOnTheHostToTheHost) {
  const auto chain = [](const Tensor& x) { return ((x + 1).sin() * 2).cos(); };
  expect_as_written([&, ones = filled(1)](const Tensor& on_host) { return chain(chain(ones) * on_host); },
                    [](int call) { return torch::full({}, 1.0 * call); });
}

TEST_F(DeviceGraphs, FollowACaptureWhoseMemoryMoves) {
  const Tensor factor = filled(1);
  expect_as_written([&](const Tensor& x) { return ((x * factor).sin() + 1).cos(); },
                    [&](int call) {
                      if (call == 5) factor.resize_({1000}).resize_({3});
                      factor.fill_(call);
                      return filled(call);
                    });
}

TEST_F(DeviceGraphs, SeeAWriteThroughAnArgumentThatIsAlsoCaptured) {
  const Tensor state = filled(0);
  const auto step = fabric.compile(
      [&](const Tensor& x) {
        state.add_(1);
        return (x * 2 + 1) * 3;
      },
      {.strict = true});
  const auto loop = [&] {
    for (int call = 1; call <= 2 * kCalls; ++call) EXPECT_TRUE(near(step(state.view({3})), filled((6 * call) + 3), 0));
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, loop), {"without device graphs", "shares memory"}));
}

TEST_F(DeviceGraphs, FollowTheRateAndALossScaleThatChanges) {
  const auto train = [](bool compiles) {
    Fabric job = launch_job("16-mixed");
    const auto model = job.setup(make_mlp());
    auto sgd = job.setup(TwinLoops::sgd(model->parameters()));
    const auto step = [&](const Batch& own, const Tensor& weight) {
      sgd.zero_grad();
      job.backward(loss_of(model, own) * weight);
      sgd.step();
    };
    const auto compiled = job.compile(step, {.strict = true});
    std::vector<Tensor> skipped;
    for (int i = 0; i < 2 * kCalls; ++i) {
      sgd.param_groups()[0].options().set_lr(0.01 / (i + 1));
      // From the tenth step on, the gradients overflow until the scale has fallen.
      const Tensor weight = torch::full({}, i < kCalls ? 1.0 : 100.0, job.device());
      const Batch own = own_rows(job, joined_batch(job, i));
      compiles ? compiled(own, weight) : step(own, weight);
      skipped.push_back(torch::tensor(sgd.step_was_skipped()));
    }
    EXPECT_TRUE(skipped[kCalls].item<bool>() && !skipped.back().item<bool>());
    EXPECT_TRUE(!compiles || compiled.explain().find("device graph of") != std::string::npos);
    std::ranges::copy(weights_of(job, model), std::back_inserter(skipped));
    return skipped;
  };
  const std::vector<Tensor> written = train(false);
  EXPECT_TRUE(all_near(train(true), written, 0));
}

}  // namespace
}  // namespace heddle::testing::device_graphs
