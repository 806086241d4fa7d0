// A simulator that trains its own controller while it runs. Its control loop keeps a fixed rate and acts on the newest
// policy, while ranks that are threads of the same process learn from what it has seen. The first trainer throws on
// purpose. The simulator goes on, and a second trainer resumes from the first one's checkpoint.
//
//   embedded --devices 2

#include <c10/util/ScopeExit.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <atomic>
#include <chrono>
#include <future>
#include <iostream>
#include <mutex>
#include <optional>
#include <random>
#include <stdexcept>
#include <thread>

#include "common/launch_flags.h"
#include "common/scratch_folder.h"
#include "pendulum.h"
#include "replay_buffer.h"
#include "soft_actor_critic.h"

namespace {

using examples::Mlp;
using examples::Pendulum;
using Clock = std::chrono::steady_clock;

constexpr int kEpisodeTicks = 200;
constexpr int kTicksToHold = 50;  // An episode succeeds if the pendulum is upright for its last ones.
constexpr int kSuccessesInARow = 5;
constexpr int64_t kBatchSize = 128;  // on each rank
constexpr int64_t kLeastTransitions = 500;
constexpr int kPublishEvery = 20;
constexpr int kSaveEvery = 200;

/// All that the control loop and the trainer share.
class Exchange {
 public:
  /// Nothing writes to a policy once it is here, so the control loop can use it without a lock.
  void publish(Mlp policy) {
    const std::scoped_lock lock(mutex_);
    std::swap(policy_, policy);
  }
  [[nodiscard]] Mlp newest_policy() const {
    const std::scoped_lock lock(mutex_);
    return policy_;
  }

  examples::ReplayBuffer replay{100'000};
  std::atomic<bool> is_closing = false;

 private:
  mutable std::mutex mutex_;
  Mlp policy_ = examples::make_actor();
};

struct InjectedFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// One rank's part. Returns the number of updates so far.
int train(heddle::Fabric& fabric, Exchange& exchange, const std::filesystem::path& checkpoints,
          std::optional<int> fail_at) {
  fabric.seed(0);
  examples::SoftActorCritic agent(fabric);
  int updates = 0;
  heddle::State state = agent.state();
  state.add("updates", updates);
  if (const auto newest = fabric.newest_checkpoint(checkpoints)) {
    fabric.load(*newest, state);
    fabric.out() << c10::str("resumed from update ", updates, '\n');
  }
  const auto update = fabric.compile([&](const torch::Tensor& rows) { agent.update(rows); });

  while (exchange.replay.size() < kLeastTransitions) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  // Ranks that each read the flag could leave at different steps. `should_stop` gives all the same answer.
  while (!fabric.should_stop()) {
    if (exchange.is_closing) fabric.request_stop();
    update(fabric.to_device(exchange.replay.sample(kBatchSize)));
    if (++updates % kPublishEvery == 0) {
      Mlp copy = agent.copy_of_actor();
      if (fabric.is_global_zero()) exchange.publish(std::move(copy));
    }
    if (updates % kSaveEvery == 0)
      fabric.save(checkpoints / c10::str("update-", updates), state, {.background = true, .keep_last = 1});
    if (updates == fail_at && fabric.global_rank() == fabric.world_size() - 1)
      throw InjectedFault(c10::str("a fault on purpose in rank ", fabric.global_rank(), " at update ", updates));
  }
  return updates;
}

int train_despite_a_fault(const heddle::Options& options, Exchange& exchange, int fail_at) {
  const examples::ScratchFolder checkpoints;
  const auto run = [&](std::optional<int> fault) {
    return heddle::launch(options,
                          [&](heddle::Fabric& fabric) { return train(fabric, exchange, checkpoints.path(), fault); });
  };
  try {
    return run(fail_at);
  } catch (const InjectedFault& fault) {
    std::cout << c10::str("the trainer threw: ", fault.what(), '\n');
  }
  return run(std::nullopt);
}

class ControlLoop {
 public:
  ControlLoop(Exchange& exchange, int rate)
      : exchange_(exchange), period_(Clock::duration(std::chrono::seconds(1)) / rate) {}

  struct Episode {
    double reward = 0;
    bool succeeded = true;
  };

  Episode play(Pendulum pendulum) {
    const torch::NoGradGuard no_grad;
    Episode episode;
    for (int tick = 0; tick < kEpisodeTicks; ++tick) {
      std::this_thread::sleep_until(due_);
      Pendulum::Observation before = pendulum.observation();
      const torch::Tensor output = exchange_.newest_policy()(torch::from_blob(before.data(), {1, 3}));
      const auto effort = examples::draw_effort(output).value.item<float>();
      const Clock::time_point acted = Clock::now();
      worst_delay_ = std::max(worst_delay_, acted - due_);
      due_ = std::max(due_ + period_, acted);  // A late tick does not make the next ones hurry.

      const float reward = pendulum.drive(effort);
      exchange_.replay.add({before, effort, reward, pendulum.observation()});
      episode.reward += reward;
      if (tick >= kEpisodeTicks - kTicksToHold && !pendulum.is_upright()) episode.succeeded = false;
    }
    return episode;
  }

  /// From when a tick was due until its effort was known.
  [[nodiscard]] double worst_delay_ms() const {
    return std::chrono::duration<double, std::milli>(worst_delay_).count();
  }

 private:
  Exchange& exchange_;
  Clock::duration period_;
  Clock::time_point due_ = Clock::now();
  Clock::duration worst_delay_{};
};

}  // namespace

int main(int argc, char** argv) try {
  heddle::Options options{.accelerator = "cpu", .devices = 2};
  int rate = 1000;
  int most_episodes = 500;
  int fail_at = 500;
  CLI::App app("Learns to swing a pendulum up, inside the simulator that controls it.");
  examples::add_launch_flags(app, options);
  app.option_defaults()->always_capture_default();
  app.add_option("--rate", rate, "The control loop's ticks a second; 20 is real time")->check(CLI::Range(1, 100'000));
  app.add_option("--max-episodes", most_episodes, "Fail after this many")->check(CLI::Range(3, 1'000'000));
  app.add_option("--fail-at", fail_at, "The update at which the first trainer throws; 0 is never")
      ->check(CLI::NonNegativeNumber);
  CLI11_PARSE(app, argc, argv);

  torch::manual_seed(0);
  Exchange exchange;
  auto trainer = std::async(std::launch::async, [&] { return train_despite_a_fault(options, exchange, fail_at); });
  // Should the control loop throw, the future's destructor would wait for the trainer for ever.
  const auto close = c10::make_scope_exit([&] { exchange.is_closing = true; });

  ControlLoop control(exchange, rate);
  std::mt19937 random(0);
  std::uniform_real_distribution<float> any_angle(-Pendulum::kHanging, Pendulum::kHanging);
  int swing_ups = 0;
  for (int episode = 1; episode <= most_episodes && swing_ups < kSuccessesInARow; episode += 2) {
    if (trainer.wait_for(std::chrono::seconds(0)) == std::future_status::ready) break;  // It has failed for good.
    control.play(Pendulum(any_angle(random)));  // Starts near the top show the trainer what there is to gain.
    const ControlLoop::Episode from_below = control.play(Pendulum(Pendulum::kHanging));
    swing_ups = from_below.succeeded ? swing_ups + 1 : 0;
    std::cout << c10::str("episode ", episode + 1, "  return from hanging ", from_below.reward,
                          from_below.succeeded ? "  upright\n" : "\n")
              << std::flush;
  }
  exchange.is_closing = true;
  const int updates = trainer.get();
  std::cout << (swing_ups == kSuccessesInARow ? "learned" : "did not learn") << " the swing-up in " << updates
            << " updates\n"
            << "worst delay of the control loop " << control.worst_delay_ms() << " ms, at " << rate
            << " ticks a second\n";
  return swing_ups == kSuccessesInARow ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "embedded: " << error.what() << '\n';
  return 1;
}
