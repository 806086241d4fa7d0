// The C++ half of test_exported.py: exported_driver TASK ARCHIVE INPUTS OUTPUT. Tensors travel as files of torch.save.
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <fstream>
#include <iterator>

#include "common/gpt.h"
#include "common/resnet.h"

namespace {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

Tensors read_tensors(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const c10::IValue tuple = torch::pickle_load({std::istreambuf_iterator<char>(file), {}});
  Tensors tensors;
  for (const c10::IValue& element : tuple.toTupleRef().elements()) tensors.push_back(element.toTensor());
  return tensors;
}

void write_tensors(heddle::Fabric& fabric, const char* path, const std::map<std::string, Tensor>& tensors) {
  torch::nn::Module holder;
  for (const auto& [name, tensor] : tensors) holder.register_buffer(name, tensor);
  fabric.save_weights(path, holder);
}

/// The inputs end with the targets. Writes the logits of the first row, the losses of three steps, and the logits
/// again.
void train(heddle::Fabric& fabric, char** argv) {
  const auto model = fabric.setup([&] { return heddle::nn::ExportedModule(argv[2]); });
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), std::stod(argv[5])));
  const auto rows = [all = read_tensors(argv[3])](int64_t parts, int64_t part) {
    Tensors own;
    for (const Tensor& tensor : all) own.push_back(tensor.chunk(parts)[part]);
    return own;
  };
  const auto logits_of = [&](const Tensors& x) {
    return (x.size() == 2   ? model.forward<Tensors>(x[0])
            : x.size() == 3 ? model.forward<Tensors>(x[0], x[1])
                            : model.forward<Tensors>(x[0], x[1], x[2]))[0];
  };
  const auto evaluate = [&] {
    const torch::NoGradGuard no_grad;
    model->eval();
    return logits_of(rows(rows(1, 0)[0].size(0), 0));
  };
  const Tensor before = evaluate();
  model->train();
  const Tensors own = rows(fabric.world_size(), fabric.global_rank());
  Tensors losses;
  for (int step = 0; step < 3; ++step) {
    torch::manual_seed((10 * step) + fabric.global_rank());
    optimizer.zero_grad();
    const Tensor loss = torch::cross_entropy_loss(logits_of(own).flatten(0, -2), own.back().flatten());
    fabric.backward(loss);
    optimizer.step();
    losses.push_back(fabric.all_reduce(loss, heddle::Reduce::kMean));
  }
  write_tensors(fabric, argv[4], {{"before", before}, {"losses", torch::stack(losses)}, {"after", evaluate()}});
}

/// Exports with one input, and writes the logits of another.
template <class Model>
void export_with_logits(heddle::Fabric& fabric, const Model& model, char** argv) {
  const Tensors inputs = read_tensors(argv[3]);
  const torch::NoGradGuard no_grad;
  model->eval();
  fabric.export_model(argv[2], model, inputs[0]);
  write_tensors(fabric, argv[4], {{"logits", model(inputs[1])}});
}

struct Structured : torch::nn::Module {
  std::pair<std::map<std::string, Tensor>, Tensors> forward(const std::tuple<Tensor, Tensors>& x, double scale,
                                                            bool on) {
    Tensor y = norm(layer(std::get<0>(x) + std::get<1>(x)[0])) * (on ? scale : 1);
    y.select(1, 0).add_(torch::tensor({1.0, 2.0}));
    const Tensor picked = y.index({torch::indexing::Slice(), torch::tensor(std::vector<int64_t>{2, 0})});
    return {{{"y", y.masked_fill(y > 100, -INFINITY)}, {"picked", picked}}, std::get<0>(y.max(1)).chunk(2)};
  }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(3, 3));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(3));
};

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string task = argv[1];
  auto fabric = heddle::launch({.accelerator = "cpu"});
  fabric.seed(0);
  if (task == "train") {
    train(fabric, argv);
  } else if (task == "resnet50") {
    const auto model = fabric.setup(examples::ResNet50(3, 1000));
    fabric.load_weights(argv[5], model);
    export_with_logits(fabric, model, argv);
  } else if (task == "gpt") {
    export_with_logits(fabric, fabric.setup([] { return examples::Gpt(examples::GptOptions{.gpt2 = true}); }), argv);
  } else if (task == "again") {
    export_with_logits(fabric, fabric.setup(heddle::nn::ExportedModule(argv[5])), argv);
  } else {
    const std::tuple x(torch::randn({2, 3}), Tensors{torch::randn({2, 3})});
    fabric.export_model(argv[2], fabric.setup(Structured()), x, 2.5, true);
  }
}
