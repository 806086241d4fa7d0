// gradient_norms against the gradients of a plain model on the joined batch.

#include "support/divided_mlp.h"
#include "support/notices.h"
#include "support/training.h"

namespace heddle::testing::gradient_norms {
namespace {

using torch::Tensor;

template <class Plain>
void expect_norms_of(const Plain& plain, const torch::OrderedDict<std::string, Tensor>& norms) {
  std::vector<std::string> names;
  for (const auto& item : plain->named_parameters()) {
    if (!item->grad().defined()) continue;
    names.push_back(item.key());
    ASSERT_TRUE(norms.contains(item.key())) << item.key();
    EXPECT_TRUE(near(norms[item.key()], item->grad().to_dense().norm())) << item.key();
  }
  EXPECT_EQ(norms.keys(), names);
}

HEDDLE_NEEDS(GradientNorms, kWithOrWithoutTensorParallel);

TEST(GradientNorms, AreThoseOfTheWholeGradientsThatExist) {
  auto fabric = launch_job();
  const auto model = fabric.setup(make_divided_mlp(1), kSmallBuckets);
  auto plain = make_divided_mlp(1);
  EXPECT_TRUE(fabric.gradient_norms(model).is_empty());
  model->named_parameters()["4.bias"].requires_grad_(false);
  plain->named_parameters()["4.bias"].requires_grad_(false);
  for (int step = 0; step < 2; ++step) {  // the second adds to gradients that the first must have left alone
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))));
    loss_of(plain, joined_batch(fabric, step)).backward();
    const auto norms = fabric.gradient_norms(model);
    expect_norms_of(plain, norms);
    EXPECT_EQ(norms["0.weight"].device(), fabric.device());
  }
  fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, 0))), {.sync = false});
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.gradient_norms(model); }, {"[gradient_norms]", "sync"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.gradient_norms(plain); }, {"\"0.weight\"", "set up"}));
}

TEST(GradientNorms, MakeACompiledFunctionRunAsWritten) {
  auto fabric = launch_job();
  const auto model = fabric.setup(make_divided_mlp(1));
  auto plain = make_divided_mlp(1);
  const auto compiled = fabric.compile([&](const Batch& own) {
    fabric.backward(loss_of(model, own));
    return fabric.gradient_norms(model)["2.weight"];
  });
  Tensor norm;
  EXPECT_TRUE(is_one_notice(notices_of(fabric, [&] { norm = compiled(own_rows(fabric, joined_batch(fabric, 0))); }),
                            {"runs as written"}));
  loss_of(plain, joined_batch(fabric, 0)).backward();
  EXPECT_TRUE(near(norm, plain->named_parameters()["2.weight"].grad().norm()));
}

HEDDLE_NEEDS(GradientNorms.CountARepeatedRowOfASparseGradientOnce, kCpu);
TEST(GradientNorms, CountARepeatedRowOfASparseGradientOnce) {
  auto fabric = launch_job();
  const auto table = fabric.setup(torch::nn::Embedding(torch::nn::EmbeddingOptions(10, 4).sparse(true)));
  fabric.backward(table(torch::tensor({3, 3, 3, 7, 7, 7, 7})).sum());
  EXPECT_NEAR(fabric.gradient_norms(table)["weight"].item<double>(), 10, 1e-5);  // four 3s and four 4s
}

}  // namespace
}  // namespace heddle::testing::gradient_norms
