// A program for the tests to run as a job. It trains until told to stop or for TRAINER_STEPS, and prints the weights'
// fingerprint. With TRAINER_CHECKPOINTS it saves there and resumes, and with TRAINER_LOGS it logs. TRAINER_THREADS
// makes the ranks threads, TRAINER_COMPILE compiles the step, and TRAINER_WORKERS gives the loader workers.
#include <heddle/heddle.h>
#include <torch/torch.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <limits>
#include <string_view>
#include <thread>

namespace {

void say(const auto&... parts) { std::cout << c10::str(parts..., '\n') << std::flush; }

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

struct Points : torch::data::Dataset<Points> {
  torch::data::Example<> get(std::size_t index) override {
    const torch::Tensor point = torch::randn({16}, at::detail::createCPUGenerator(index + 1));
    return {point, point.narrow(0, 0, 4).argmax()};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 208; }
};

std::size_t fingerprint_of(const std::vector<torch::Tensor>& weights) {
  const torch::Tensor flat = torch::nn::utils::parameters_to_vector(weights);
  return std::hash<std::string_view>()({static_cast<const char*>(flat.data_ptr()), flat.nbytes()});
}

void train(heddle::Fabric& fabric) {
  say("rank ", fabric.global_rank(), " is ", getpid());
  fabric.seed(1);
  namespace nn = torch::nn;
  const std::int64_t width = std::stoi(variable("TRAINER_WIDTH", "32"));
  auto model = fabric.setup(nn::Sequential(nn::Linear(16, width), nn::ReLU(), nn::Dropout(0.1), nn::Linear(width, 4)));
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 1e-2));
  auto loader =
      fabric.setup_dataloader(Points().map(torch::data::transforms::Stack<>()),
                              torch::data::DataLoaderOptions(4).workers(std::stoi(variable("TRAINER_WORKERS", "0"))));
  if (!variable("TRAINER_LOGS").empty()) fabric.add_logger(heddle::csv_logger(variable("TRAINER_LOGS")));
  int step = 0;
  const heddle::State state{{"model", model}, {"optimizer", optimizer}, {"loader", loader}, {"step", step}};
  const std::filesystem::path folder = variable("TRAINER_CHECKPOINTS");
  const auto save = [&](bool background) {
    if (!folder.empty())
      fabric.save(folder / c10::str("step-", step), state, {.background = background, .keep_last = 2});
  };
  if (const auto newest = folder.empty() ? std::nullopt : fabric.newest_checkpoint(folder)) fabric.load(*newest, state);

  const auto learn = [&](const torch::data::Example<>& batch) {
    optimizer.zero_grad();
    const torch::Tensor noisy = batch.data + (0.01 * torch::randn_like(batch.data));
    auto loss = nn::functional::cross_entropy(model->forward(noisy), batch.target);
    fabric.backward(loss);
    optimizer.step();
    return loss;
  };
  const auto compiled = fabric.compile(learn, {.strict = true});
  const bool compiles = !variable("TRAINER_COMPILE").empty();

  const int steps = std::stoi(variable("TRAINER_STEPS", "2000000000"));
  // The test's kills must all come before the end, however the machine schedules it.
  const std::filesystem::path gate = variable("TRAINER_GATE");
  while (step < steps) {
    for (auto& batch : *loader) {
      const torch::Tensor loss = compiles ? compiled(batch) : learn(batch);
      ++step;
      fabric.log("loss", loss);
      if (fabric.should_stop()) {
        save(/*background=*/false);
        say("rank ", fabric.global_rank(), " stopped at step ", step);
        return;
      }
      if (step % 10 == 0) {
        const double mean = fabric.all_reduce(loss.item<double>(), heddle::Reduce::kMean);
        fabric.out() << "step " << step << " loss " << mean << std::endl;
        save(/*background=*/step % 20 == 0);
      }
      if (step == steps) break;
    }
  }
  while (!gate.empty() && !std::filesystem::exists(gate)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  fabric.with_full_parameters(model, [&] { say("weights ", fingerprint_of(model->parameters())); });
}

}  // namespace

int main() {
  say("pid ", getpid());
  const heddle::Options options{.accelerator = "cpu"};
  if (variable("TRAINER_THREADS").empty()) {
    auto fabric = heddle::launch(options);
    train(fabric);
  } else {
    heddle::launch(options, train);
  }
}
