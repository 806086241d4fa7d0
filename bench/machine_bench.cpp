// Prints a line of JSON for each measurement of what the machine and Heddle's transport can do: the arithmetic rate of
// a large matrix product, and the time of an all-reduce by size, beside that of one pass over the same memory.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <vector>

namespace {

/// Microseconds per call: the median of 9 runs.
double time_of(const std::function<void()>& call, int64_t calls) {
  std::vector<double> times;
  for (int run = 0; run < 9; ++run) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < calls; ++i) call();
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    times.push_back(elapsed.count() / static_cast<double>(calls));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main() {
  const auto fabric = heddle::launch({.accelerator = "cpu"});
  if (fabric.world_size() == 1) {
    constexpr int64_t kSide = 1536;
    const auto matrix = torch::randn({kSide, kSide});
    const auto precision = fabric.autocast();
    const double time = time_of([&] { matrix.mm(matrix); }, 3);
    std::cout << R"({"gflops": )" << 2.0 * kSide * kSide * kSide / time / 1e3 << "}\n";
    return 0;
  }
  for (const int64_t kibibytes : {1, 32, 1 << 10, 8 << 10, 94 << 10}) {
    const auto values = torch::ones({kibibytes * 256});
    const auto copy = values.clone();
    const int64_t calls = std::clamp<int64_t>((32 << 10) / kibibytes, 1, 200);
    const double reduce = time_of([&] { (void)fabric.all_reduce(values, heddle::Reduce::kMean); }, calls);
    const double pass = time_of([&] { copy.add_(values); }, calls);
    fabric.out() << R"({"kibibytes": )" << kibibytes << R"(, "all_reduce": )" << reduce << R"(, "one_pass": )" << pass
                 << "}\n";
  }
}
