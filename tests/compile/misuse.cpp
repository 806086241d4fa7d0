// Each line that must not compile, after the words that the compiler's error must have. check_misuse.cmake reads them.
#ifdef HEDDLE_MISUSE

#include <heddle/heddle.h>
#include <torch/data/datasets/base.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

namespace samplers = torch::data::samplers;
using torch::Tensor;

struct Net : torch::nn::Module {};
struct Unnamed {
  Tensor field;
};
struct ByValue {
  Tensor field;
};
auto tensors(ByValue& value) { return std::make_tuple(value.field); }
struct Final final : torch::optim::SGD {
  using SGD::SGD;
};
struct Stream : torch::data::datasets::StreamDataset<Stream, Tensor> {
  Tensor get_batch(std::size_t) override;
  std::optional<std::size_t> size() const override;
};
struct ByName : torch::data::datasets::BatchDataset<ByName, Tensor, std::string> {
  Tensor get_batch(std::string) override;
  std::optional<std::size_t> size() const override;
};

void misuse(heddle::Fabric fabric, Net net, torch::optim::SGD plain, heddle::Optimizer<torch::optim::SGD> set_up,
            Unnamed unnamed, std::map<std::pair<int, int>, int> by_pair, Tensor x, heddle::Module<Net> model) {
  // error: write fabric.setup(std::move(model))
  fabric.setup(net);
  // error: write auto optimizer = fabric.setup(std::move(plain_optimizer))
  fabric.setup(plain);
  // error: This optimizer is already set up
  fabric.setup(std::move(set_up));
  // error: it must be movable
  fabric.setup(Final({x}, 0.1));
  // error: Heddle cannot find the tensors in this type
  fabric.to_device(unnamed);
  // error: use std::tie, not std::make_tuple
  fabric.to_device(ByValue());
  // error: drop the distributed sampler
  fabric.setup_dataloader(heddle::TensorDataset(x), samplers::DistributedRandomSampler(1), 1);
  // error: its BatchRequest must be built from
  fabric.setup_dataloader(ByName(), 1);
  // error: Give each part its own stream
  heddle::random_split(Stream(), {0.5, 0.5}, 0);
  // error: recompute needs a callable that returns its results
  heddle::recompute([](const Tensor&) {}, x);
  // error: Put this value in one first
  heddle::State{{"step", 1}};
  // error: A State cannot save this type
  heddle::State{{"unnamed", unnamed}};
  // error: needs numbers, enums or strings as its keys
  heddle::State{{"map", by_pair}};
  // error: write fabric.save_weights(path, model)
  torch::save(model, "model.pt");
  // error: write fabric.load_weights(path, model)
  torch::load(model, "model.pt");
}

#endif
