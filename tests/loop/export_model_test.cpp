// Python's reading of these files is in tests/interop. Here Heddle's own reader stands in for it.
#include "loop/exported_files.h"
#include "support/job.h"
#include "support/notices.h"
#include "support/training.h"

namespace heddle::testing::export_model {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

/// Its forward is any function of a layer and an input.
struct Layered : nn::Module {
  using Function = std::function<Tensor(Layered&, const Tensor&)>;

  explicit Layered(Function given) : function(std::move(given)) {}
  Tensor forward(const Tensor& x) { return function(*this, x); }

  Function function;
  nn::Linear layer = register_module("layer", nn::Linear(3, 3));
  Tensor count = register_buffer("count", torch::zeros({}));
  Tensor member = torch::ones({3});
};

struct Nested : nn::Module {
  using Result = std::tuple<std::map<std::string, Tensor>, std::vector<Tensor>, std::optional<Tensor>, int>;

  Nested() { register_parameter("tied", layer->weight); }
  Result forward(const Batch& batch, double scale, const std::optional<Tensor>& absent) {
    Tensor hidden = drop(norm(layer(batch.data))) * scale;
    hidden.select(1, 0).mul_(batch.target);
    const Tensor constant = torch::tensor(std::vector<float>{1, 2, 3, 4}).to(hidden.device());
    return {{{"b", hidden + constant}, {"a", hidden.sum()}}, hidden.chunk(2, 1), absent, 7};
  }

  nn::Linear layer = register_module("layer", nn::Linear(6, 4));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.5));
};

struct Divided : nn::Module {
  Tensor forward(const Tensor& x) { return down(up(x).tanh()); }

  heddle::nn::ColumnParallelLinear up = register_module("up", heddle::nn::ColumnParallelLinear(6, 8));
  heddle::nn::RowParallelLinear down = register_module("down", heddle::nn::RowParallelLinear(8, 3));
};

HEDDLE_NEEDS(Export.WritesAModelThatGivesTheSameResults, kWithOrWithoutTensorParallel);
TEST(Export, WritesAModelThatGivesTheSameResults) {
  for (const auto& [precision, tolerance] : {std::pair("32-true", 1e-5), {"bf16-mixed", 0.02}, {"bf16-true", 0.02}}) {
    auto fabric = launch_job(std::string(precision));
    const SharedFolder folder(fabric);
    const auto model = fabric.setup(Divided(), kSmallBuckets);
    const Tensor input = joined_batch(fabric, 0).data;
    fabric.export_model(folder / "net.pt2", model, fabric.to_device(torch::zeros_like(input)));
    const Tensor found = ExportedModule(folder / "net.pt2").forward(input);
    EXPECT_TRUE(near(found, model(fabric.to_device(input)), tolerance)) << precision;
    EXPECT_EQ(found.scalar_type(), torch::kFloat);
  }
}

TEST(Export, RecordsTheModeAndTheStructureAndChangesNothing) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(Nested(), kSmallBuckets);
  const Batch batch = joined_batch(fabric, 0);
  torch::manual_seed(3);
  fabric.export_model(folder / "train.pt2", model, fabric.to_device(batch), 2.0, std::optional<Tensor>());
  const Tensor draw = torch::rand({});
  torch::manual_seed(3);
  EXPECT_TRUE(near(draw, torch::rand({}), 0));
  EXPECT_TRUE(all_near(model->buffers(), {torch::zeros({4}), torch::ones({4}), torch::zeros({})}, 0));

  ExportedModule trained(folder / "train.pt2");
  EXPECT_THAT(trained.named_parameters().keys(),
              ::testing::ElementsAre("tied", "layer.bias", "norm.weight", "norm.bias"));
  const Tensor dropped = std::get<1>(trained.forward<Nested::Result>(batch))[1];
  EXPECT_GT((dropped == 0).sum().item<int>(), 0);
  EXPECT_EQ(trained.named_buffers()["norm.num_batches_tracked"].item<int>(), 1);

  model->eval();
  fabric.export_model(folder / "eval.pt2", model, fabric.to_device(batch), 2.0, std::optional<Tensor>());
  const Batch other = joined_batch(fabric, 1);
  const torch::NoGradGuard no_grad;
  const auto [map, list, absent, number] = ExportedModule(folder / "eval.pt2").forward<Nested::Result>(other);
  const auto expected = model(fabric.to_device(other), 2.0, std::nullopt);
  EXPECT_TRUE(
      all_near({map.at("a"), map.at("b")}, {std::get<0>(expected).at("a"), std::get<0>(expected).at("b")}, 1e-4));
  EXPECT_TRUE(all_near(list, std::get<1>(expected)));
  EXPECT_FALSE(absent);
  EXPECT_EQ(number, 7);
}

TEST(Export, WritesAnImportedModelAgain) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(ExportedModule(archive_named("language-2.11"), {.recompute = {"Block"}}));
  const Tensor ids = known("language.ids");
  const Tensor mask = known("language.mask");
  fabric.export_model(folder / "again.pt2", model, fabric.to_device(ids.flip(0)),
                      fabric.to_device(torch::ones_like(mask)));
  ExportedModule again(folder / "again.pt2");
  again.eval();
  using Outputs = std::map<std::string, Tensor>;
  EXPECT_TRUE(near(again.forward<Outputs>(ids, mask).at("logits"), known("language.logits")));
  EXPECT_FALSE(again.named_parameters()["blocks.0.norm.weight"].requires_grad());
}

TEST(ExportedFiles, KeepWhatPassesGradientsAndWhatStopsThem) {
  auto fabric = launch_job();
  const ScratchFolder folder;
  const auto model = fabric.setup(Layered([](Layered& self, const Tensor& x) {
    Tensor fixed;
    {
      const torch::NoGradGuard no_grad;
      fixed = self.layer(x).square();
    }
    return (self.layer(x) * fixed) + self.layer->bias.data() + self.member + torch::tensor({1.0, 2.0, 3.0});
  }));
  const Tensor x = torch::randn({2, 3});
  fabric.export_model(folder.path() / "a.pt2", model, torch::ones({2, 3}));
  ExportedModule again(folder.path() / "a.pt2");
  again.forward(x).square().sum().backward();
  fabric.backward(model(x).square().sum());
  EXPECT_TRUE(all_near(gradients_of(again.parameters()), gradients_of(model->parameters())));
}

TEST(ExportedFiles, HoldLibTorchsTransformerAndRecurrentLayers) {
  auto fabric = launch_job();
  const ScratchFolder folder;
  const auto transformer =
      fabric.setup(nn::Transformer(nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(8).dropout(0)));
  const auto lstm = fabric.setup(nn::LSTM(8, 4));
  fabric.export_model(folder.path() / "t.pt2", transformer, torch::randn({3, 2, 8}), torch::randn({3, 2, 8}));
  fabric.export_model(folder.path() / "l.pt2", lstm, torch::randn({3, 2, 8}));
  const Tensor x = torch::randn({3, 2, 8});
  EXPECT_TRUE(near(ExportedModule(folder.path() / "t.pt2").forward(x, -x), transformer(x, -x)));
  using States = std::tuple<Tensor, std::tuple<Tensor, Tensor>>;
  EXPECT_TRUE(near(std::get<0>(ExportedModule(folder.path() / "l.pt2").forward<States>(x)), std::get<0>(lstm(x))));
}

struct PassThrough : torch::autograd::Function<PassThrough> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) { return x.round(); }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    return gradients;
  }
};

TEST(ExportedFiles, AreNotWrittenForAModelThatCannotBeRecorded) {
  auto fabric = launch_job();
  const ScratchFolder folder;
  const fs::path path = folder.path() / "net.pt2";
  const auto write = [&](const Layered::Function& function) {
    fabric.export_model(path, fabric.setup(Layered(function)), torch::ones({2, 3}));
  };
  const auto custom = [](Layered& self, const Tensor& x) { return PassThrough::apply(self.layer(x)); };
  EXPECT_TRUE(is_one_notice(stderr_of([&] { write(custom); }), {"custom autograd function"}));
  const std::string before = bytes_in(path);
  const auto refuses = [&](const Layered::Function& function, const char* cause) {
    return throws<UsageError>([&] { write(function); }, {"cannot be recorded", cause});
  };
  EXPECT_TRUE(refuses([](Layered&, const Tensor& x) { return x.sum().item<float>() > 0 ? x : -x; }, ".item()"));
  EXPECT_TRUE(refuses([](Layered&, const Tensor& x) { return x.index({x > 0}); }, "depends on data"));
  EXPECT_TRUE(refuses([](Layered&, const Tensor& x) { return x.to_sparse().to_dense(); }, "sparse"));
  EXPECT_TRUE(refuses([](Layered& self, const Tensor& x) { return self.member = self.member + x; }, "member"));
  EXPECT_TRUE(refuses([](Layered& self, const Tensor& x) { return self.count.set_data(self.count + 1), x; }, "buffer"));
  const auto raw_kernel = [](Layered&, const Tensor& x) {
    Tensor result = torch::empty_like(x);
    for (int i = 0; i < x.numel(); ++i) result.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[i];
    return result;
  };
  EXPECT_TRUE(refuses(raw_kernel, "raw pointers"));
  EXPECT_EQ(bytes_in(path), before);
  EXPECT_THAT(names_in(folder.path()), ::testing::ElementsAre("net.pt2"));
}

TEST(Export, ReplacesOnlyAnArchiveAndFailsOnAllRanks) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(make_mlp(), kSmallBuckets);
  const Tensor x = torch::ones({1, 6}, fabric.device());
  if (fabric.is_global_zero()) write_bytes(folder / "notes.pt2", "my notes");
  EXPECT_TRUE(
      throws<CheckpointError>([&] { fabric.export_model(folder / "notes.pt2", model, x); }, {"does not overwrite"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.export_model(folder / "net.pt", model, x); }, {"must end in .pt2"}));
  for (int time = 0; time < 2; ++time) fabric.export_model(folder / "net.pt2", model, x);
  EXPECT_EQ(bytes_in(folder / "notes.pt2"), "my notes");
  EXPECT_THAT(names_in(folder / ""), ::testing::ElementsAre("net.pt2", "notes.pt2"));

  // Training goes on as if nothing had happened.
  auto plain = make_mlp();
  const Batch joined = joined_batch(fabric, 0);
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 1));
  fabric.backward(loss_of(model, own_rows(fabric, joined)));
  optimizer.step();
  loss_of(plain, joined).backward();
  torch::optim::SGD(plain->parameters(), 1).step();
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

}  // namespace
}  // namespace heddle::testing::export_model
