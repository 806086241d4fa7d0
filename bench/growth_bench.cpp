// Measures jobs whose time and memory must grow no faster than their size, at a usual size and at ten times it, and
// prints a Markdown table. Each measurement has a process of its own, for the sake of its peak.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <filesystem>
#include <functional>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>

#include "common/scratch_folder.h"
#include "common/subprocess.h"
#include "peak_rss.h"

namespace bench {
namespace {

namespace fs = std::filesystem;

/// What one process does: a `phase` of a case, with the files of the phases before it in `folder`.
struct Task {
  std::string phase;
  std::int64_t size = 0;
  fs::path folder;
};

/// Prints the seconds that `work` takes, and the megabytes by which it raises the peak.
void measure(const heddle::Fabric& fabric, const std::function<void()>& work) {
  const double peak_before = peak_rss_mb();
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  fabric.out() << "measured " << time.count() << ' ' << peak_rss_mb() - peak_before << '\n';
}

/// A log of 100 names, with a checkpoint at nine tenths of it. A resumed run logs each name by a call of its own.
void run_log(heddle::Fabric& fabric, const Task& task, const std::shared_ptr<heddle::Logger>& logger) {
  constexpr int kNames = 100;
  const std::int64_t saved_step = task.size / 10 * 9;
  fabric.add_logger(logger);
  if (task.phase == "write") {
    for (std::int64_t step = 0; step < task.size; ++step) {
      std::map<std::string, heddle::Metric> row;
      for (int name = 0; name < kNames; ++name) row.emplace(c10::str("metric", name), 1.0 / (name + 3.0 + (step % 7)));
      fabric.log_dict(row, step);
      if (step == saved_step) fabric.save(task.folder / "checkpoint", {});
    }
    return;
  }
  measure(fabric, [&] {
    fabric.load(task.folder / "checkpoint", {});
    for (int name = 0; name < (task.phase == "1 name" ? 1 : kNames); ++name)
      fabric.log(c10::str("metric", name), 1, saved_step);
    fabric.save(task.folder / "resumed", {});  // waits for the logger
  });
}

class Counting : public torch::data::datasets::Dataset<Counting, std::size_t> {
 public:
  explicit Counting(std::size_t size) : size_(size) {}

  std::size_t get(std::size_t index) override { return index; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return size_; }

 private:
  std::size_t size_;
};

void run_loader(heddle::Fabric& fabric, const Task& task) {
  measure(fabric, [&] {
    const auto loader = fabric.setup_dataloader<torch::data::samplers::SequentialSampler>(Counting(task.size), 32);
    for (const auto& batch : loader) {
      if (batch.front() >= 32'000) break;
    }
  });
}

void run_all_reduce(heddle::Fabric& fabric, const Task& task) {
  const auto bytes = torch::ones({task.size}, torch::kByte);
  fabric.barrier();
  measure(fabric, [&] { TORCH_CHECK(fabric.all_reduce(bytes, heddle::Reduce::kSum)[-1].item<int>() == 2); });
}

/// 36 bytes of data.
struct Transition {
  torch::Tensor observation;
  torch::Tensor next;
  std::int64_t action = 0;
  float reward = 0;
  heddle::State state() {
    return {{"observation", observation}, {"next", next}, {"action", action}, {"reward", reward}};
  }
};

void run_replay_buffer(heddle::Fabric& fabric, const Task& task) {
  std::vector<Transition> buffer;
  const heddle::State state{{"buffer", buffer}};
  if (task.phase == "load") {
    measure(fabric, [&] { fabric.load(task.folder / "checkpoint", state); });
    TORCH_CHECK(buffer.back().action == task.size - 1);
    return;
  }
  buffer.reserve(task.size);
  for (std::int64_t index = 0; index < task.size; ++index) buffer.push_back({torch::rand(3), torch::rand(3), index, 1});
  measure(fabric, [&] { fabric.save(task.folder / "checkpoint", state); });
}

/// A step of a residual MLP with `size` layers, of about 16 operators each.
void run_compile(heddle::Fabric& fabric, const Task& task) {
  torch::nn::Sequential layers;
  for (std::int64_t i = 0; i < task.size; ++i) layers->push_back(torch::nn::Linear(64, 64));
  const auto model = fabric.setup(layers);
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters()));
  const auto forward = [](torch::nn::SequentialImpl& all, torch::Tensor x) {
    for (auto& layer : all) x = x + 0.01 * layer.forward(x).tanh() * x.sigmoid();
    return x;
  };
  const auto step = [&](const torch::Tensor& x) {
    optimizer.zero_grad();
    fabric.backward(model.call(forward, x).square().mean());
    optimizer.step();
  };
  const auto compiled = fabric.compile(step, {.strict = true});
  const torch::Tensor batch = torch::randn({256, 64});
  const int calls_before = task.phase == "later call" ? 4 : 0;
  for (int i = 0; i < 3; ++i) step(batch);
  for (int i = 0; i < calls_before; ++i) compiled(batch);
  // The process's peak would be that of the calls before.
  fabric.reset_peak_memory();
  const auto start = std::chrono::steady_clock::now();
  task.phase == "as written" ? step(batch) : compiled(batch);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  fabric.out() << "measured " << time.count() << ' ' << static_cast<double>(fabric.memory().peak) / 1e6 << '\n';
}

struct Case {
  std::string name;
  std::string label;
  std::string unit;
  std::int64_t usual_size;
  std::vector<std::string> phases;
  std::function<void(heddle::Fabric&, const Task&)> run;
  int ranks = 1;
};

std::vector<Case> all_cases() {
  const auto csv = [](heddle::Fabric& fabric, const Task& task) {
    run_log(fabric, task, heddle::csv_logger(task.folder));
  };
  const auto events = [](heddle::Fabric& fabric, const Task& task) {
    run_log(fabric, task, heddle::tensorboard_logger(task.folder));
  };
  return {{"csv", "Resume a CSV log", "steps", 15'000, {"write", "1 name", "100 names"}, csv},
          {"events", "Resume an event file", "steps", 5'000, {"write", "1 name", "100 names"}, events},
          {"loader", "Sequential loader", "samples", 100'000'000, {"first 1,000 batches"}, run_loader},
          {"all_reduce", "`all_reduce` on 2 ranks", "bytes", 40'000'000, {"sum"}, run_all_reduce, 2},
          {"replay", "Replay buffer", "structs", 100'000, {"save", "load"}, run_replay_buffer},
          {"compile",
           "A step, with all its tensors",
           "layers",
           100,
           {"as written", "first compiled call", "later call"},
           run_compile}};
}

void print_rows(const Case& each) {
  std::map<std::string, std::string> cells;
  for (const std::int64_t size : {each.usual_size, 10 * each.usual_size}) {
    const examples::ScratchFolder folder;
    for (const std::string& phase : each.phases) {
      const auto result = examples::run_program({fs::read_symlink("/proc/self/exe"), each.name, "--phase", phase,
                                                 "--size", std::to_string(size), "--folder", folder.path()});
      TORCH_CHECK(result.status == 0, each.label, ", ", phase, ", failed with status ", result.status);
      std::istringstream words(result.output);
      double seconds = 0;
      double megabytes = 0;
      for (std::string word; words >> word;) {
        if (word != "measured" || !(words >> seconds >> megabytes)) continue;
        cells[phase] += c10::str(std::fixed, std::setprecision(3), ' ', seconds, " | ", std::lround(megabytes), " |");
      }
    }
  }
  for (const std::string& phase : each.phases) {
    if (!cells.contains(phase)) continue;
    std::cout << "| " << each.label << ": " << phase << " | " << each.usual_size << ' ' << each.unit << " |"
              << cells[phase] << '\n'
              << std::flush;
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  std::vector<bench::Case> cases = bench::all_cases();
  std::vector<std::string> names(cases.size());
  std::ranges::transform(cases, names.begin(), &bench::Case::name);
  std::vector<std::string> chosen = names;
  bench::Task task;
  CLI::App app("Measures time and memory at a usual size and at ten times it, with files in TMPDIR.");
  app.add_option("CASES", chosen, "Default: all")->check(CLI::IsMember(names));
  app.add_option("--phase", task.phase)->group("");  // these three are for the processes that it starts
  app.add_option("--size", task.size)->group("");
  app.add_option("--folder", task.folder)->group("");
  CLI11_PARSE(app, argc, argv);
  std::erase_if(cases, [&](const bench::Case& each) { return std::ranges::count(chosen, each.name) == 0; });

  if (!task.phase.empty()) {
    auto fabric = heddle::launch({.accelerator = "cpu", .devices = cases.front().ranks});
    cases.front().run(fabric, task);
    return 0;
  }
  std::cout << "| | Usual size | Seconds | Extra MB | Seconds at 10x | Extra MB at 10x |\n"
               "| --- | ---: | ---: | ---: | ---: | ---: |\n";
  std::ranges::for_each(cases, bench::print_rows);
}
