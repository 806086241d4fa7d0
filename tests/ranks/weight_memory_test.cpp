// Programs that take the address of a weight, or give a weight other memory.

#include "checkpoint/folders.h"
#include "compat/released_storage.h"
#include "support/notices.h"
#include "support/twin_loops.h"

namespace heddle::testing::weight_memory {
namespace {

using torch::Tensor;

/// Five matrices, each a unit. Matrix `i` is full of `i + 1`.
struct Matrices : torch::nn::Module {
  Matrices() {
    for (int i = 0; i < 5; ++i) register_parameter(std::to_string(i), torch::full({32, 32}, i + 1.0));
  }
};

struct RawPointers : ::testing::Test {
  /// Takes the address of every matrix, and only then reads them.
  [[nodiscard]] std::vector<float> read_through(const std::function<const float*(const Tensor&)>& address_of) const {
    return model.call([&](Matrices& matrices) {
      std::vector<const float*> pointers;
      for (const Tensor& matrix : matrices.parameters()) pointers.push_back(address_of(matrix));
      std::vector<float> values(pointers.size());
      std::ranges::transform(pointers, values.begin(), [](const float* pointer) { return pointer[20]; });
      return values;
    });
  }

  void expect_sharded_again() const {
    EXPECT_TRUE(throws<std::exception>([&] { std::ignore = model->parameters()[0].data_ptr(); }, {"sharded"}));
  }

  Fabric fabric = launch_job();
  Module<Matrices> model = fabric.setup(Matrices(), {.bucket_bytes = 4096});
  const std::vector<float> expected = {1, 2, 3, 4, 5};
};

HEDDLE_NEEDS(RawPointers, kShardedParameters, kCpu);

TEST_F(RawPointers, StayGoodInUnitsThatTheProgramKeeps) {
  const auto kept = [](const Tensor& matrix) {
    keep_gathered(matrix);
    return matrix.const_data_ptr<float>();
  };
  EXPECT_EQ(notices_of(fabric, [&] { EXPECT_EQ(read_through(kept), expected); }), "");
  expect_sharded_again();
  EXPECT_TRUE(throws<UsageError>([&] { keep_gathered(model->parameters()[0]); }, {"with_full_parameters"}));
  EXPECT_NO_THROW(keep_gathered(torch::ones({1})));
}

#if __has_include(<c10/core/StorageMaterializer.h>)
static_assert(kCanWatchAddresses);

TEST_F(RawPointers, KeepTheirUnitsGatheredWithOneNotice) {
  const auto passes = [&] {
    for (int pass = 0; pass < 3; ++pass) {
      EXPECT_EQ(read_through([](const Tensor& matrix) { return matrix.data_ptr<float>(); }), expected);
      EXPECT_EQ(read_through([](const Tensor& matrix) {
                  const Tensor row = matrix[3];
                  std::ignore = row.abs();
                  return row.accessor<float, 1>().data();
                }),
                expected);
    }
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, passes), {"unit \"0\"", "keep_gathered"}));
  expect_sharded_again();
}

TEST_F(RawPointers, MayBeTakenInBackward) {
  const auto weights = model->parameters();
  const Tensor input = torch::ones({}, torch::requires_grad());
  input.register_hook([&](const Tensor& gradient) { return gradient * weights[4].data_ptr<float>()[0]; });
  fabric.backward(model.call([&](Matrices&) { return input * weights[1].mean(); }));
  EXPECT_EQ(input.grad().item<float>(), 2 * 5);
}

TEST_F(RawPointers, ThatAreConstCannotReadAnAbsentUnitUnnoticed) {
  const auto read = [&] {
    std::ignore = read_through([](const Tensor& matrix) { return matrix.const_data_ptr<float>(); });
  };
  EXPECT_TRUE(throws<UsageError>(read, {"const_data_ptr", "keep_gathered"}));
  EXPECT_EQ(read_through([](const Tensor& matrix) { return matrix.data_ptr<float>(); }), expected);
}
#endif

struct NewData : ::testing::Test, TwinLoops {
  /// Doubles every weight through `set_data`.
  void double_weights() {
    const torch::NoGradGuard no_grad;
    model.call([](torch::nn::Module& layers) {
      for (const Tensor& parameter : layers.parameters()) parameter.set_data(2 * parameter);
    });
    for (const Tensor& parameter : plain->parameters()) parameter.mul_(2);
  }

  SharedFolder folder{fabric};
};

HEDDLE_NEEDS(NewData, kOneNode);

TEST_F(NewData, IsWhatIsSavedAndCopied) {
  double_weights();
  fabric.save(folder / "checkpoint", {{"model", model}});
  fabric.save_weights(folder / "model.safetensors", model);
  std::array copies = {make_mlp(2), make_mlp(2), make_mlp(2)};
  fabric.load(folder / "checkpoint", {{"model", copies[0]}});
  fabric.load_weights(folder / "model.safetensors", copies[1]);
  fabric.copy_weights(model, copies[2]);
  for (const auto& copy : copies) EXPECT_TRUE(all_near(copy->parameters(), plain->parameters(), 0));
}

TEST_F(NewData, IsReplacedByALoadOrACopyEvenIfOnlyOneRankHasIt) {
  const Tensor input = joined_batch(fabric, 0).data;
  fabric.save_weights(folder / "other.safetensors", make_mlp(2));
  if (is_last_rank()) model->parameters()[0].set_data(torch::zeros({9, 6}, fabric.device()));
  fabric.load_weights(folder / "other.safetensors", model);
  EXPECT_TRUE(near(model(fabric.to_device(input)), make_mlp(2)->forward(input)));
  fabric.barrier();
  double_weights();
  fabric.copy_weights(make_mlp(3), model);
  EXPECT_TRUE(near(model(fabric.to_device(input)), make_mlp(3)->forward(input)));
}

HEDDLE_NEEDS(NewData.OnOneRankOrInAnotherShardedWeightIsRefusedAtASave, kShardedParameters, kSeveralRanks);

TEST_F(NewData, OnOneRankOrInAnotherShardedWeightIsRefusedAtASave) {
  const auto save = [&] { fabric.save_weights(folder / "model.safetensors", model); };
  const Tensor weight = model->parameters()[0];
  if (is_last_rank()) weight.set_data(torch::zeros({9, 6}, fabric.device()));
  EXPECT_TRUE(throws<UsageError>(save, {"\"0.weight\"", "with_full_parameters"}));
  const auto other = fabric.setup(make_mlp(2));
  weight.set_data(other->parameters()[0].detach());
  EXPECT_TRUE(throws<UsageError>(save, {"\"0.weight\"", "clone()"}));
}

}  // namespace
}  // namespace heddle::testing::weight_memory
