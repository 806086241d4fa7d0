#include "checkpoint/folders.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

/// `make_mlp`, with its first layer in a child, and a count of its calls in training.
torch::jit::Module make_script() {
  const auto weights = make_mlp()->parameters();
  torch::jit::Module first("First");
  first.register_attribute("training", c10::BoolType::get(), false);
  first.register_parameter("weight", weights[0], /*is_buffer=*/false);
  first.register_parameter("bias", weights[1], /*is_buffer=*/false);
  first.define("def forward(self, x):\n  return torch.linear(x, self.weight, self.bias)\n");
  first.define("def trains(self):\n  return self.training\n");
  torch::jit::Module script("Net");
  script.register_attribute("training", c10::BoolType::get(), false);
  script.register_module("first", first);
  for (int i = 2; i < 6; ++i) script.register_parameter(c10::str("p", i), weights[i], /*is_buffer=*/false);
  script.register_buffer("calls", torch::zeros({}));
  script.define(R"(
def forward(self, x):
  if self.training:
    self.calls = self.calls + 1
  hidden = torch.linear(self.first.forward(x).tanh(), self.p2, self.p3).tanh()
  return torch.linear(hidden, self.p4, self.p5)

def modes(self):
  return self.training, self.first.trains()

def features(self, x, scale: float):
  y = self.first.forward(x)
  return y, y * scale
)");
  return script;
}

TEST(Scripts, TrainFromAFileAsTheSameModelInCppDoes) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  if (fabric.is_global_zero()) make_script().save(folder / "net.pt");
  fabric.barrier();
  auto model = fabric.setup(heddle::nn::ScriptModule(folder / "net.pt"), kSmallBuckets);
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 0.01));
  auto plain = make_mlp();
  torch::optim::Adam plain_optimizer(plain->parameters(), 0.01);
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))));
    optimizer.step();
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
  }
  model->eval();
  const torch::Tensor input = joined_batch(fabric, 9).data;
  EXPECT_TRUE(near(model(fabric.to_device(input)), plain->forward(input)));
  EXPECT_EQ(model->named_buffers()["calls"].item<int>(), 4);
  EXPECT_THAT(model->named_parameters().keys(),
              ::testing::ElementsAre("p2", "p3", "p4", "p5", "first.weight", "first.bias"));
}

TEST(Scripts, LearnUnderEveryPrecision) {
  for (const auto& [precision, tolerance] : {std::pair("64-true", 1e-5),
                                             {"16-mixed", 2e-3},
                                             {"bf16-mixed", 0.015},
                                             {"16-true", 2e-3},
                                             {"bf16-true", 0.015}}) {
    auto fabric = launch_job(std::string(precision));
    auto model = fabric.setup(heddle::nn::ScriptModule(make_script()));
    auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 1));
    auto plain = make_mlp();
    const Batch joined = joined_batch(fabric, 0, 16);
    loss_of(plain, joined).backward();
    torch::optim::SGD(plain->parameters(), 1).step();
    fabric.backward(loss_of(model, own_rows(fabric, joined)));
    optimizer.step();
    EXPECT_TRUE(near(model(fabric.to_device(joined.data)), plain->forward(joined.data), tolerance)) << precision;
    EXPECT_FALSE(near(make_mlp()->forward(joined.data), plain->forward(joined.data), 0.15)) << "the step must show";
  }
}

TEST(Scripts, SetTheModeOfOnePartAlone) {
  heddle::nn::ScriptModule script(make_script());
  script.named_children()["first"]->eval();
  EXPECT_EQ((script.run<std::tuple<bool, bool>>("modes")), std::tuple(true, false));
}

TEST(Scripts, RunOtherMethodsUnderAutocast) {
  auto fabric = launch_job("bf16-mixed");
  const auto model = fabric.setup(heddle::nn::ScriptModule(make_script()));
  const torch::Tensor input = joined_batch(fabric, 0).data;
  const auto [once, twice] = model.call([&](heddle::nn::ScriptModule& script) {
    const auto results = script.run<std::tuple<torch::Tensor, torch::Tensor>>("features", fabric.to_device(input), 2.0);
    EXPECT_EQ(std::get<0>(results).scalar_type(), torch::kBFloat16);
    return results;
  });
  EXPECT_TRUE(near(once, make_mlp()[0]->as<torch::nn::Linear>()->forward(input), 0.015));
  EXPECT_TRUE(near(twice, 2 * once, 0));
}

TEST(Scripts, ListTiedWeightsOnceAndDifferentiateWithTheBufferThatForwardSaw) {
  auto fabric = launch_job();
  torch::jit::Module script("Tied");
  script.register_attribute("training", c10::BoolType::get(), true);
  const torch::Tensor weight = torch::ones({1}, torch::requires_grad());
  for (const char* name : {"a", "b"}) script.register_parameter(name, weight, /*is_buffer=*/false);
  script.register_buffer("scale", torch::full({1}, 2.0));
  script.define(R"(
def forward(self):
  y = self.a * self.scale + self.b
  self.scale = self.scale + 5
  return y
)");
  auto model = fabric.setup(heddle::nn::ScriptModule(script));
  EXPECT_THAT(model->named_parameters().keys(), ::testing::ElementsAre("a"));
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 1));
  fabric.backward(model().sum());
  optimizer.step();
  EXPECT_TRUE(near(model(), torch::full({1}, (1.0 - (2 + 1)) * (7 + 1)), 0));

  const auto outer = std::make_shared<torch::nn::Module>();
  outer->register_module("script", model.unwrap());
  EXPECT_THAT(fabric.setup(outer)->named_parameters().keys(), ::testing::ElementsAre("script.a"));
}

TEST(Scripts, NameAFileThatIsNoScriptAndAFrozenModule) {
  const ScratchFolder folder;
  write_bytes(folder.path() / "text.pt", "no archive");
  for (const char* name : {"text.pt", "missing.pt"}) {
    EXPECT_TRUE(
        throws<CheckpointError>([&] { heddle::nn::ScriptModule(folder.path() / name); }, {name, "torch.jit.save"}));
  }
  EXPECT_TRUE(throws<UsageError>([] { heddle::nn::ScriptModule(torch::jit::freeze(make_script())); }, {"frozen"}));
}

}  // namespace
}  // namespace heddle::testing
