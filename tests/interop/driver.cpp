// The C++ half of the interop tests: interop_driver TASK WEIGHTS INPUTS OUTPUT. Tensors travel as weights files.
#include <heddle/heddle.h>
#include <torch/torch.h>

#include "common/gpt2_weights.h"
#include "common/resnet.h"

namespace {

namespace nn = torch::nn;

struct Tensors : nn::Module {
  Tensors(std::initializer_list<std::pair<std::string, torch::Tensor>> tensors) {
    for (const auto& [name, tensor] : tensors) register_buffer(name, tensor);
  }
};

template <class Model>
void write_logits(heddle::Fabric& fabric, const Model& model, const torch::Tensor& input, char** argv) {
  fabric.load_weights(argv[3], Tensors{{"input", input}});
  const torch::NoGradGuard no_grad;
  model->eval();
  fabric.save_weights(argv[4], Tensors{{"logits", model(input)}});
}

template <class Model>
void train_ten_steps(heddle::Fabric& fabric, const Model& model, char** argv) {
  auto optimizer = fabric.setup(torch::optim::AdamW(model->parameters(), 0.01));
  const auto inputs = torch::empty({10, 16, 8});
  const auto targets = torch::empty({10, 16}, torch::kLong);
  fabric.load_weights(argv[3], Tensors{{"inputs", inputs}, {"targets", targets}});
  for (int step = 0; step < 10; ++step) {
    const auto own = [&](const torch::Tensor& all) {
      return all[step].chunk(fabric.world_size())[fabric.global_rank()];
    };
    optimizer.zero_grad();
    fabric.backward(nn::functional::cross_entropy(model(own(inputs)), own(targets)));
    fabric.clip_gradients(optimizer, {.max_norm = 0.5});
    optimizer.step();
  }
  fabric.save_weights(argv[4], model);
}

/// The first run saves at step 5 and ends at step 8. The second goes on from there.
void log_steps(heddle::Fabric& fabric, const std::filesystem::path& root) {
  const std::string odd_name = "=a, \"b\"\nc";
  fabric.add_logger(heddle::csv_logger(root));
  fabric.add_logger(heddle::tensorboard_logger(root));
  fabric.log_hyperparams({{"lr", 1e-5}, {"note", odd_name}, {"warm", true}});
  int step = 0;
  const heddle::State state{{"step", step}};
  const bool resumes = fabric.broadcast(std::filesystem::exists(root / "saved"));
  if (resumes) fabric.load(root / "saved", state);
  for (; step < (resumes ? 10 : 8); ++step) {
    if (step == 5) fabric.save(root / "saved", state);
    fabric.log(odd_name, resumes ? step / 4.0 : -1, step);
    const auto ramp = torch::arange(24, torch::kByte).view({4, 2, 3}) + (resumes ? 10 * step : 0);
    for (const int channels : {1, 3, 4})
      fabric.log_image("ramp" + std::to_string(channels), ramp.narrow(0, 0, channels), step);
    fabric.log_histogram("squares", torch::arange(100).square() - step, step);
    fabric.log_text("odd \xFF", "# <s>a</s> *b* &amp;\n```\n| \xC3\xA9 \xC3", step);
  }
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string task = argv[1];
  auto fabric = heddle::launch({.accelerator = "cpu"});
  if (task == "resnet50") {
    const auto model = fabric.setup(examples::ResNet50(3, 1000));
    fabric.load_weights(argv[2], model);
    write_logits(fabric, model, torch::empty({2, 3, 224, 224}), argv);
  } else if (task == "train") {
    const auto model = fabric.setup(
        nn::Sequential(nn::Linear(8, 32), nn::LayerNorm(nn::LayerNormOptions({32})), nn::GELU(), nn::Linear(32, 4)));
    fabric.load_weights(argv[2], model);
    train_ten_steps(fabric, model, argv);
  } else if (task == "script") {
    train_ten_steps(fabric, fabric.setup(heddle::nn::ScriptModule(argv[2])), argv);
  } else if (task == "log") {
    log_steps(fabric, argv[2]);
  } else {
    const auto model = fabric.setup([] { return examples::Gpt(examples::kGpt2Small); });
    fabric.load_weights(argv[2], model, task == "gpt2" ? examples::from_hugging_face_gpt2() : heddle::WeightsOptions());
    write_logits(fabric, model, torch::empty({1, 16}, torch::kLong), argv);
  }
}
