#include "loop/exported_files.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing::exported_training {
namespace {

using torch::Tensor;

fs::path language() { return archive_named("language-2.16"); }

Tensor mean_loss(const Tensor& logits, const Tensor& targets) {
  return torch::cross_entropy_loss(logits.flatten(0, -2).to(torch::kFloat), targets.flatten());
}

/// As `losses` in make_exported_files.py. A step takes an input and the targets.
template <class Step>
Tensor three_losses(const Fabric& fabric, Step&& step, const Tensor& input, const Tensor& targets) {
  std::vector<Tensor> losses;
  losses.reserve(3);
  while (losses.size() < 3)
    losses.push_back(fabric.all_reduce(step(own_rows(fabric, input), own_rows(fabric, targets)), Reduce::kMean));
  return torch::stack(losses);
}

Tensor losses_of_language(Fabric& fabric, const Module<ExportedModule>& model, bool compiles = false) {
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.5));
  const auto step = [&](const Tensor& mask, const Tensor& ids) {
    optimizer.zero_grad();
    const Tensor loss = mean_loss(model(ids, mask), ids);
    fabric.backward(loss);
    optimizer.step();
    return loss.detach();
  };
  const Tensor mask = known("language.mask");
  const Tensor ids = known("language.ids");
  return compiles ? three_losses(fabric, fabric.compile(step, {.strict = true}), mask, ids)
                  : three_losses(fabric, step, mask, ids);
}

TEST(Exported, TrainsAsPythonDoes) {
  for (const bool recomputes : {false, true}) {
    auto fabric = launch_job();
    heddle::nn::ExportedOptions options;
    if (recomputes) options.recompute = {"Block"};
    const auto model = fabric.setup([&] { return ExportedModule(language(), options); },
                                    {.bucket_bytes = 128, .units = units_named({"Block"})});
    model->eval();
    EXPECT_TRUE(near(losses_of_language(fabric, model), known("language.losses")));
  }
}

HEDDLE_NEEDS(Exported.TrainsInACompiledStep, kWholeParameters);
TEST(Exported, TrainsInACompiledStep) {
  auto fabric = launch_job();
  const auto model = fabric.setup(ExportedModule(language()));
  model->eval();
  EXPECT_TRUE(near(losses_of_language(fabric, model, /*compiles=*/true), known("language.losses")));
}

TEST(ExportedFiles, DrawWhatPythonDraws) {
  for (const bool compiles : {false, true}) {
    auto fabric = launch_job();
    const auto model = fabric.setup(ExportedModule(language()));
    fabric.seed(5);
    EXPECT_TRUE(near(losses_of_language(fabric, model, compiles), known("language.losses_with_dropout")));
  }
}

TEST(Exported, RunsAtEveryPrecision) {
  for (const auto& [precision, tolerance] :
       {std::pair("64-true", 1e-5), {"16-mixed", 5e-3}, {"bf16-mixed", 0.03}, {"16-true", 5e-3}, {"bf16-true", 0.03}}) {
    auto fabric = launch_job(std::string(precision));
    const auto model = fabric.setup(ExportedModule(language()));
    model->eval();
    // In bf16, positions above 256 would be rounded, and the angles wrong by up to a radian.
    const Tensor ids = fabric.to_device(known("language.long_ids"));
    EXPECT_TRUE(near(model(ids, torch::ones_like(ids)).slice(1, -40), known("language.last_long_logits"), tolerance))
        << precision;
    EXPECT_TRUE(near(losses_of_language(fabric, model), known("language.losses"), tolerance)) << precision;
  }
}

TEST(Exported, KeepsAFrozenBf16BaseUnderFp32Adapters) {
  for (const std::string precision : {"32-true", "bf16-mixed", "64-true"}) {
    auto fabric = launch_job(precision);
    const auto model = fabric.setup([] { return ExportedModule(archive_named("adapted")); });
    auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.5));
    const auto step = [&](const Tensor& x, const Tensor& targets) {
      optimizer.zero_grad();
      const Tensor loss = mean_loss(model(x), targets);
      fabric.backward(loss);
      optimizer.step();
      return loss.detach();
    };
    const Tensor losses = three_losses(fabric, step, known("adapted.x").to(torch::kFloat), known("adapted.targets"));
    EXPECT_TRUE(near(losses, known("adapted.losses"), 5e-3)) << precision;
    const auto parameters = model->named_parameters();
    EXPECT_EQ(parameters["base.weight"].scalar_type(), precision == "64-true" ? torch::kDouble : torch::kBFloat16);
    EXPECT_EQ(parameters["up.weight"].scalar_type(), precision == "64-true" ? torch::kDouble : torch::kFloat);
  }
}

TEST(Exported, SavesAndLoadsItsTrainableParametersAlone) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(ExportedModule(archive_named("adapted")));
  const auto fill = [&](const Module<ExportedModule>& whose, double value) {
    fabric.with_full_parameters(whose, [&] {
      for (const Tensor& parameter : whose->parameters()) parameter.detach().fill_(value);
    });
  };
  const auto sums = [&] {
    std::vector<double> all;
    for (const Tensor& weight : weights_of(fabric, model)) all.push_back(weight.sum().item<double>());
    return all;
  };
  fill(model, 1);
  fabric.save(folder / "adapter", {{"model", model}}, {.trainable_only = true});
  fabric.save(folder / "all", {{"model", model}});
  const auto rename = [](const std::string& name) { return name == "up.weight" ? "" : "lora." + name; };
  fabric.save_weights(folder / "a.safetensors", model, {.trainable_only = true, .rename = rename});
  fabric.save_weights(folder / "b.safetensors", model, {.trainable_only = true});
  EXPECT_THAT(fabric.load_weights(folder / "a.safetensors", model, {.strict = false}).extra,
              ::testing::ElementsAre("lora.down.weight"));

  for (const char* name : {"adapter", "all", "b.safetensors"}) {
    fill(model, 2);
    name[0] == 'a' ? fabric.load(folder / name, {{"model", model}}, {.trainable_only = true})
                   : fabric.load_weights(folder / name, model, {.trainable_only = true});
    EXPECT_THAT(sums(), ::testing::ElementsAre(2 * 18, 2 * 3, 12, 6)) << name;
  }
  EXPECT_TRUE(throws<CheckpointError>([&] { fabric.load(folder / "adapter", {{"model", model}}); },
                                      {"model/base.weight", ".trainable_only"}));
  const auto to_one_name = [](const std::string&) { return std::string("same"); };
  EXPECT_TRUE(
      throws<UsageError>([&] { fabric.save_weights(folder / "c.pt", model, {.rename = to_one_name}); }, {"\"same\""}));
  const auto to_nothing = [](const std::string&) { return std::string(); };
  EXPECT_TRUE(
      throws<UsageError>([&] { fabric.save_weights(folder / "c.pt", model, {.rename = to_nothing}); }, {"no tensor"}));
  // The calls of the first release.
  fabric.save_weights(folder / "d.pt", model, {});
  fabric.save_weights(folder / "d.pt", model, CallSite::current());
  fabric.save_weights(folder / "d.pt", model, {"train.cpp", 3});
}

#ifdef __linux__
std::int64_t bytes_read_by_this_thread() {
  std::ifstream counters("/proc/thread-self/io");
  std::string name;
  std::int64_t bytes = -1;
  counters >> name >> bytes;
  return bytes;
}

HEDDLE_NEEDS(Exported.IsReadInPartsWhenBuiltInShards, kShardedParameters, kSeveralRanks);
TEST(Exported, IsReadInPartsWhenBuiltInShards) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto source = fabric.setup(torch::nn::Sequential(torch::nn::Linear(500, 501), torch::nn::Linear(501, 500)));
  const Tensor x = torch::ones({2, 500}, fabric.device());
  fabric.export_model(folder / "wide.pt2", source, x);
  const auto build = [&] { return ExportedModule(folder / "wide.pt2"); };
  const std::int64_t before = bytes_read_by_this_thread();
  ASSERT_GE(before, 0);
  const auto model = fabric.setup(build, {.bucket_bytes = 1 << 16});
  const auto file_bytes = static_cast<double>(fs::file_size(folder / "wide.pt2"));
  EXPECT_LT(bytes_read_by_this_thread() - before, file_bytes * ((1.0 / fabric.world_size()) + 0.1));
  EXPECT_TRUE(near(model(x), source(x), 0));

  std::string bytes = bytes_in(folder / "wide.pt2");
  bytes[bytes.size() / 4] ^= 1;
  if (fabric.is_global_zero()) write_bytes(folder / "damaged.pt2", bytes);
  fabric.barrier();
  const auto set_up_damaged = [&] {
    std::ignore = fabric.setup([&] { return ExportedModule(folder / "damaged.pt2"); });
  };
  EXPECT_TRUE(throws<CheckpointError>(set_up_damaged, {"damaged.pt2", "CRC"}));
}
#endif

}  // namespace
}  // namespace heddle::testing::exported_training
