#include "checkpoint/folders.h"
#include "support/notices.h"
#include "support/twin_loops.h"

namespace heddle::testing::drift {
namespace {

namespace nn = torch::nn;

struct Drift : ::testing::Test, TwinLoops {
  /// A step whose gradients come from `autograd::grad`, and pass through `change`.
  void step_by_hand(int step, const std::function<torch::Tensor(const torch::Tensor&)>& change) {
    const auto parameters = model->parameters();
    const auto gradients = torch::autograd::grad({loss(step)}, parameters);
    for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].mutable_grad() = change(gradients[i]);
  }

  /// Takes steps on the loss plus a term with `centre`, which belongs to no model. `update` follows each.
  std::string train_with(const torch::Tensor& centre, const std::function<void()>& update) {
    return notices_of(fabric, [&] {
      for (int step = 0; step < 4; ++step) {
        optimizer.zero_grad();
        centre.mutable_grad().reset();
        fabric.backward((forward(own_rows(fabric, joined_batch(fabric, step).data)) - centre).square().mean());
        optimizer.step();
        update();
      }
    });
  }

  torch::Tensor lone = torch::zeros({3}, torch::requires_grad().device(fabric.device()));
  SharedFolder folder{fabric};
};

HEDDLE_NEEDS(Drift, kSeveralRanks, kOneNode);

TEST_F(Drift, IsNotReportedOfAnOrdinaryLoop) {
  const auto loop = [&] {
    take_steps(0, 4);
    const auto input = own_rows(fabric, joined_batch(fabric, 0).data).clone().requires_grad_();
    for (int pass = 0; pass < 4; ++pass) fabric.backward(forward(input).sum());
    fabric.save(folder / "checkpoint", {{"model", model}});
  };
  EXPECT_EQ(notices_of(fabric, loop), "");
}

TEST_F(Drift, OfAssignedGradientsIsReportedOnceEvenIfItStartsLate) {
  const auto loop = [&] {
    take_steps(0, 4);
    for (int step = 0; step < 3; ++step) {
      step_by_hand(step, std::identity());
      optimizer.step();
    }
    fabric.save_weights(folder / "model.safetensors", model);
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, loop), {"gradient of \"0.weight\"", "all_reduce"}));
  EXPECT_TRUE(std::filesystem::exists(folder / "model.safetensors"));
}

TEST_F(Drift, IsReportedOfALoopThatMakesNoCollectiveCall) {
  const auto whole_job = [] {
    auto job = launch_job();
    const auto layer = job.setup(nn::Linear(2, 2));
    auto own_optimizer = job.setup(sgd(layer->parameters()));
    layer.unwrap()->bias.mutable_grad() =
        torch::full({2}, job.global_rank(), torch::dtype(torch::kFloat).device(job.device()));
    own_optimizer.step();
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, whole_job), {"gradient of \"bias\""}));
}

TEST_F(Drift, IsNotReportedOfGradientsThatTheLoopAveragesAndClips) {
  const auto loop = [&] {
    for (int step = 0; step < 3; ++step) {
      step_by_hand(step, [&](const torch::Tensor& gradient) { return fabric.all_reduce(gradient, Reduce::kMean); });
      fabric.clip_gradients(optimizer, {.max_norm = 0.05});
      optimizer.step();
      plain_optimizer.zero_grad();
      loss_of(plain, joined_batch(fabric, step)).backward();
      nn::utils::clip_grad_norm_(plain->parameters(), 0.05);
      plain_optimizer.step();
    }
    fabric.save(folder / "checkpoint", {{"model", model}});
  };
  EXPECT_EQ(notices_of(fabric, loop), "");
  EXPECT_TRUE(weights_match());
}

HEDDLE_NEEDS(Drift.OfAWeightThatForwardWritesIsReported, kWholeParameters);

TEST_F(Drift, OfAWeightThatForwardWritesIsReported) {
  const auto write = [&](int layer, const torch::Tensor& output) {
    if (layer == 2) model->parameters()[3].data().add_(output.detach().mean());
  };
  const auto loop = [&] {
    for (int step = 0; step < 3; ++step) take_step(step, write);
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, loop), {"\"2.bias\" differs", "max_norm", "with_full_parameters"}));
}

HEDDLE_NEEDS(Drift.OfOneElementOnOneRankIsReportedAtASaveThatGoesThrough, kWholeParameters);

TEST_F(Drift, OfOneElementOnOneRankIsReportedAtASaveThatGoesThrough) {
  const auto wide = fabric.setup(nn::Linear(100, 100));
  take_steps(0, 3);
  if (is_last_rank()) wide.unwrap()->weight.data()[77][77] += 1;
  const auto save = [&] { fabric.save(folder / "checkpoint", {{"model", wide}}); };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, save),
                            {"\"weight\" differs between ranks 0 and " + std::to_string(fabric.world_size() - 1)}));
  EXPECT_NO_THROW(fabric.load(folder / "checkpoint", {{"model", wide}}));
}

TEST_F(Drift, OfATensorOutsideEveryModelIsReported) {
  torch::optim::SGD own({lone}, 0.5);
  EXPECT_TRUE(
      is_one_notice(train_with(lone, [&] { own.step(); }), {"Float[3]", "drift_test.cpp", "register_parameter"}));
}

HEDDLE_NEEDS(Drift.IsNotLookedForInADenseCopyOfASparseTensor, kCpu);

TEST_F(Drift, IsNotLookedForInADenseCopyOfASparseTensor) {
  constexpr std::int64_t kSide = 1'000'000;
  const auto rows = torch::ones({kSide + 1}, torch::kLong).index_put_({0}, 0);
  const auto edges = torch::sparse_csr_tensor(rows, torch::zeros({1}, torch::kLong), torch::ones({1}), {kSide, kSide},
                                              torch::dtype(torch::kFloat).layout(torch::kSparseCsr))
                         .requires_grad_();
  const auto nested = torch::_nested_tensor_from_tensor_list({torch::ones({1}), torch::ones({2})}).requires_grad_();
  fabric.backward(loss(0) + edges.values().sum() + nested.to_padded_tensor(0).sum());
  EXPECT_EQ(edges.grad().values().item<float>(), 1);
}

TEST_F(Drift, IsNotReportedOfSuchATensorIfTheLoopAveragesItsGradient) {
  EXPECT_EQ(train_with(lone, [&] { lone.data().sub_(fabric.all_reduce(lone.grad(), Reduce::kMean)); }), "");
}

}  // namespace
}  // namespace heddle::testing::drift
