// Losses over all_gather_rows, against one process that has all the rows.

#include "support/notices.h"
#include "support/twin_loops.h"

namespace heddle::testing::gathered_rows {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

/// As CLIP's: each row of `first` must pick its partner among all of `second`.
Tensor contrastive_loss(const Tensor& first, const Tensor& second) {
  const Tensor partners = torch::arange(first.size(0), first.options().dtype(torch::kLong));
  return nn::functional::cross_entropy(4 * first.mm(second.t()), partners);
}

struct GatheredRows : ::testing::Test, TwinLoops {
  using Counts = std::vector<std::int64_t>;

  /// The last data rank has `last` rows, and the others 4. A lone rank always has some.
  [[nodiscard]] Counts ending_in(std::int64_t last) const {
    Counts counts(fabric.data_size(), 4);
    if (last > 0 || counts.size() > 1) counts.back() = last;
    return counts;
  }
  [[nodiscard]] Tensor all_of(int step, const Counts& counts) const {
    return joined_batch(fabric, step).data.narrow(0, 0, std::reduce(counts.begin(), counts.end()));
  }
  [[nodiscard]] Tensor own_of(int step, const Counts& counts) const {
    return fabric.to_device(all_of(step, counts).split_with_sizes(counts)[fabric.data_rank()].clone());
  }

  Tensor train(const Tensor& own) {
    optimizer.zero_grad();
    const Tensor first = fabric.all_gather_rows(model(own));
    Tensor value = contrastive_loss(first, fabric.all_gather_rows(model(own.flip(1))));
    fabric.backward(value);
    optimizer.step();
    return value;
  }

  Tensor train_plainly(const Tensor& all) {
    plain_optimizer.zero_grad();
    Tensor value = contrastive_loss(plain->forward(all), plain->forward(all.flip(1)));
    value.backward();
    plain_optimizer.step();
    return value;
  }

  [[nodiscard]] bool can_compile() const {
    return fabric.strategy() != "fsdp" && fabric.strategy() != "fsdp_cpu_offload" &&
           fabric.data_size() == fabric.world_size();
  }
};

HEDDLE_NEEDS(GatheredRows, kWithOrWithoutTensorParallel);

TEST_F(GatheredRows, GiveTheStepsOfOneProcessWithEvenUnevenAndEmptyShares) {
  int step = 0;
  for (const std::int64_t last : {4, 4, 4, 1, 0, 4}) {
    EXPECT_TRUE(near(train(own_of(step, ending_in(last))), train_plainly(all_of(step, ending_in(last))))) << step;
    ++step;
  }
  take_steps(0, 2);  // whose backward passes make no call
  EXPECT_TRUE(weights_match());
}

TEST_F(GatheredRows, SumTheGradientsOfLossesThatDifferFromRankToRank) {
  const Tensor embedded = model(own_of(0, ending_in(4)));
  fabric.backward(embedded.mm(fabric.all_gather_rows(embedded).t()).logsumexp(1).mean());
  optimizer.step();
  const Tensor all = plain->forward(all_of(0, ending_in(4)));
  all.mm(all.t()).logsumexp(1).mean().backward();
  plain_optimizer.step();
  EXPECT_TRUE(weights_match());
}

TEST_F(GatheredRows, TakeARankThatHasNoRowsAndRunsNoModel) {
  const Tensor own = own_of(0, ending_in(0));
  const Tensor rows = fabric.all_gather_rows(own.size(0) > 0 ? model(own) : torch::empty({0, 3}, fabric.device()));
  fabric.backward(contrastive_loss(rows, rows.flip(1)));
  optimizer.step();
  const Tensor all = plain->forward(all_of(0, ending_in(0)));
  contrastive_loss(all, all.flip(1)).backward();
  plain_optimizer.step();
  EXPECT_TRUE(weights_match());
}

TEST_F(GatheredRows, HaveASecondDerivative) {
  const Tensor own = own_of(0, ending_in(2)).requires_grad_();
  const Tensor first = torch::autograd::grad({fabric.all_gather_rows(own).pow(3).sum()}, {own}, {}, true, true)[0];
  const double ranks = fabric.data_size();  // each has the whole loss
  EXPECT_TRUE(near(first, 3 * ranks * own.square(), 1e-4));
  EXPECT_TRUE(near(torch::autograd::grad({first.sum()}, {own})[0], 6 * ranks * own, 1e-4));
}

TEST_F(GatheredRows, HaveGradientsIn16BitsAndInComplexNumbers) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf, torch::kComplexFloat}) {
    const Tensor own = own_of(0, ending_in(1)).cpu().requires_grad_();
    const Tensor all =
        fabric.all_gather_rows(dtype == torch::kComplexFloat ? torch::complex(own, own.detach()) : own.to(dtype));
    const Tensor gradient =
        torch::autograd::grad({(all.is_complex() ? torch::view_as_real(all) : all).sum()}, {own})[0];
    EXPECT_TRUE(near(gradient, torch::full_like(own, fabric.data_size()), 0)) << dtype;
  }
}

TEST_F(GatheredRows, ComeInRankOrderInAnyDtypeAndLayout) {
  for (const auto dtype : {torch::kLong, torch::kBool, torch::kBFloat16}) {
    const Tensor own = (3 * own_of(0, ending_in(3))).to(dtype).t().contiguous().t();
    const Tensor all = fabric.all_gather_rows(own);
    EXPECT_EQ(all.scalar_type(), dtype);
    EXPECT_TRUE(near(all, (3 * all_of(0, ending_in(3))).to(dtype), 0)) << dtype;
  }
  EXPECT_THAT(fabric.all_gather_rows(torch::empty({0, 5})).sizes().vec(), ::testing::ElementsAre(0, 5));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.all_gather_rows(torch::ones({})); }, {"one dimension"}));
  if (fabric.data_size() == 1) return;
  const Tensor ragged = torch::ones({2, 1 + fabric.data_rank()});
  EXPECT_TRUE(throws<CommunicationError>([&] { std::ignore = fabric.all_gather_rows(ragged); }, {"[1]", "[2]"}));
}

TEST_F(GatheredRows, AreWhatAllGatherAdvisesOnceForATensorThatRequiresAGradient) {
  const Tensor learnt = torch::ones({2}, torch::requires_grad());
  const auto gather = [&](const Tensor& tensor) {
    return notices_of(fabric, [&] { std::ignore = fabric.all_gather(tensor); });
  };
  EXPECT_EQ(gather(learnt.detach()), "");
  {
    const torch::NoGradGuard no_grad;
    EXPECT_EQ(gather(learnt), "");
  }
  EXPECT_TRUE(is_one_notice(gather(learnt), {"gathered_rows_test.cpp", "all_gather_rows", "detach"}));
  EXPECT_EQ(gather(learnt), "");
}

TEST_F(GatheredRows, AreNodesOfAPlanWhateverTheCountsAndBesideRanksWithoutOne) {
  const auto compiled = fabric.compile([&](const Tensor& own) { return train(own); }, {.strict = can_compile()});
  int step = 0;
  for (const std::int64_t last : {4, 4, 4, 4, 4, 4, 1, 4, 0, 1}) {
    const Tensor own = own_of(step, ending_in(last));
    const bool as_written = step == 9 && fabric.data_rank() == 1;
    EXPECT_TRUE(near(as_written ? train(own) : compiled(own), train_plainly(all_of(step, ending_in(last))))) << step;
    ++step;
  }
  EXPECT_TRUE(weights_match());
  if (!can_compile() || fabric.data_size() == 1) return;
  EXPECT_TRUE(contains(compiled.explain(), {"fabric.all_gather_rows", "the backward of all_gather_rows"}));
}

TEST_F(GatheredRows, LeaveNoTraceOfAPlanThatStartedAgain) {
  const Tensor calls = torch::zeros({}, fabric.device());
  const auto function = [&](const Tensor& even, const Tensor& uneven) {
    calls.add_(1);
    const Tensor first = fabric.all_gather_rows(even + torch::rand_like(even)).mul_(calls);
    return std::vector{first, fabric.all_gather_rows(uneven + torch::rand_like(uneven))};
  };
  const auto results_of = [&](const auto& callable) {
    fabric.seed(1);
    calls.zero_();
    std::vector<Tensor> results;
    for (const std::int64_t last : {4, 2, 2})
      std::ranges::copy(callable(own_of(0, ending_in(4)), own_of(1, ending_in(last))), std::back_inserter(results));
    EXPECT_EQ(calls.item<int>(), 3);
    return results;
  };
  const auto written = results_of(function);
  EXPECT_TRUE(all_near(results_of(fabric.compile(function, {.strict = can_compile()})), written));
}

HEDDLE_NEEDS(GatheredRowsWithoutAPlan, kSeveralRanks, kWholeParameters);
using GatheredRowsWithoutAPlan = GatheredRows;

TEST_F(GatheredRowsWithoutAPlan, AreWhatAFunctionGetsThatHasAlreadyTakenAStep) {
  const auto twice = fabric.compile([&](const Tensor& own) {
    train(own);
    return train(own);
  });
  EXPECT_TRUE(is_one_notice(notices_of(fabric, [&] { twice(own_of(0, ending_in(1))); }),
                            {"runs as written", "all_gather_rows after fabric.backward"}));
  for (int i = 0; i < 2; ++i) train_plainly(all_of(0, ending_in(1)));
  EXPECT_TRUE(weights_match());
}

TEST_F(GatheredRowsWithoutAPlan, AreNotGatheredTwiceByACallThatStartsAgainAsWritten) {
  const auto sum = fabric.compile([&](const Tensor& own) {
    const Tensor all = fabric.all_gather_rows(own);
    return all.size(0) % fabric.data_size() == 0 ? all.sum() : torch::full({}, all.sum().item<float>());
  });
  for (const std::int64_t last : {3, 4}) {
    const Tensor own = own_of(0, ending_in(last));
    const Tensor expected = all_of(0, ending_in(last)).sum();
    const std::string notices = notices_of(fabric, [&] { EXPECT_TRUE(near(sum(own), expected)); });
    EXPECT_EQ(notices.find(".item()") != std::string::npos, last == 3) << notices;
  }
}

}  // namespace
}  // namespace heddle::testing::gathered_rows
