// A plug-in that trains on three ranks inside host.c.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <cstdio>
#include <filesystem>
#include <stdexcept>

#include "common/scratch_folder.h"

namespace {

struct Fault : std::runtime_error {
  Fault() : runtime_error("a fault on purpose") {}
};

/// Points on the plane y = 2 a - 3 b + 1.
struct Plane : torch::data::Dataset<Plane> {
  torch::data::Example<> get(std::size_t /*index*/) override {
    const torch::Tensor point = torch::randn({2});
    return {point, ((2 * point[0]) - (3 * point[1]) + 1).unsqueeze(0)};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 1 << 12; }
};

/// Starts every kind of thread that a rank has. Returns the largest error of a coefficient.
double fit_plane(heddle::Fabric& fabric, const std::filesystem::path& folder, int steps, void (*in_each_step)()) {
  fabric.seed(1);
  fabric.add_logger(heddle::csv_logger(folder));
  const auto model = fabric.setup(torch::nn::Linear(2, 1), {.bucket_bytes = 4});
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.2));
  const auto loader = fabric.setup_dataloader(Plane().map(torch::data::transforms::Stack<>()),
                                              torch::data::DataLoaderOptions(4).workers(1));
  const auto learn = [&](const torch::data::Example<>& batch) {
    optimizer.zero_grad();
    torch::Tensor loss = torch::mse_loss(model(batch.data), batch.target);
    fabric.backward(loss);
    optimizer.step();
    return loss;
  };
  const auto compiled = fabric.compile(learn, {.strict = true});
  int step = 0;
  for (const auto& batch : loader) {
    fabric.log("loss", fabric.strategy() == "fsdp" ? learn(batch) : compiled(batch));
    if (fabric.is_global_zero() && in_each_step != nullptr) in_each_step();
    if (fabric.should_stop() || ++step == steps) break;
  }
  fabric.save(folder / "checkpoint", {{"model", model}, {"optimizer", optimizer}}, {.background = true});
  const torch::nn::Linear fitted(2, 1);
  fabric.copy_weights(model, fitted);
  return (torch::cat({fitted->weight[0], fitted->bias}) - torch::tensor({2.0F, -3.0F, 1.0F}))
      .abs()
      .max()
      .item<double>();
}

}  // namespace

/// Returns the largest error of a coefficient, -1 if the job ended with the fault that it was asked for, or else -2.
extern "C" double plugin_train(const char* strategy, int steps, int fails, void (*in_each_step)()) try {
  const examples::ScratchFolder folder;
  const heddle::Options options{.accelerator = "cpu", .devices = 3, .strategy = std::string(strategy)};
  return heddle::launch(options, [&](heddle::Fabric& fabric) {
    const double error = fit_plane(fabric, folder.path(), steps, in_each_step);
    if (fails != 0 && fabric.global_rank() == 2) throw Fault();
    fabric.barrier();
    return error;
  });
} catch (const Fault&) {
  return -1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "plugin: %s\n", error.what());
  return -2;
}

extern "C" int plugin_threads_of_caller() { return torch::get_num_threads(); }
