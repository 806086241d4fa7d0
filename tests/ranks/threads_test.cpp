#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "support/twin_loops.h"

// A second thread's forward gives its result or throws a UsageError there. Either way, training is unharmed.
namespace heddle::testing {
namespace {

/// Nothing if Heddle refused. Any other exception reaches the test.
std::optional<torch::Tensor> unless_refused(bool with_gradients, const std::function<torch::Tensor()>& forward) {
  const torch::AutoGradMode mode(with_gradients);
  try {
    return forward().detach().cpu();
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

void run_on_new_thread(const std::function<void()>& work) { std::async(std::launch::async, work).get(); }

/// Runs `test` with and without gradients, and with a second thread on every rank and on the last one alone.
void for_each_second_thread(const std::function<void(TwinLoops&, bool has_thread, bool with_gradients)>& test) {
  for (const bool on_every_rank : {true, false}) {
    for (const bool with_gradients : {false, true}) {
      SCOPED_TRACE(c10::str(on_every_rank ? "on every rank" : "on one rank", with_gradients ? ", with gradients" : ""));
      TwinLoops job;
      job.take_steps(0, with_gradients ? 3 : 0);  // so that half of the cases interrupt a steady loop
      test(job, on_every_rank || job.is_last_rank(), with_gradients);
      job.take_step(20);
      EXPECT_TRUE(job.weights_match());
    }
  }
}

/// Runs a forward of the model in training on a new thread, and waits for it.
void expect_right_or_refused(TwinLoops& job, bool with_gradients) {
  const torch::Tensor probe = joined_batch(job.fabric, 99).data;
  std::optional<torch::Tensor> output;
  run_on_new_thread(
      [&] { output = unless_refused(with_gradients, [&] { return job.forward(job.fabric.to_device(probe)); }); });
  if (output) {
    EXPECT_TRUE(near(*output, job.plain->forward(probe)));
  }
}

TEST(SecondThreads, StartedInsideForwardLeaveTrainingUnharmed) {
  for_each_second_thread([](TwinLoops& job, bool has_thread, bool with_gradients) {
    job.take_step(10, [&](int layer, const torch::Tensor&) {
      if (has_thread && layer == 1) expect_right_or_refused(job, with_gradients);
    });
  });
}

TEST(SecondThreads, StartedInsideBackwardLeaveTrainingUnharmed) {
  for_each_second_thread([](TwinLoops& job, bool has_thread, bool with_gradients) {
    job.take_step(10, [&](int layer, const torch::Tensor& output) {
      if (!has_thread || layer != 1) return;
      output.register_hook([&](const torch::Tensor&) { expect_right_or_refused(job, with_gradients); });
    });
  });
}

TEST(SecondThreads, StartedBetweenTheCallsOfAStepLeaveTrainingUnharmed) {
  for_each_second_thread([](TwinLoops& job, bool has_thread, bool with_gradients) {
    job.optimizer.zero_grad();
    const torch::Tensor loss = job.loss(10);
    if (has_thread) expect_right_or_refused(job, with_gradients);
    job.fabric.backward(loss);
    if (has_thread) expect_right_or_refused(job, with_gradients);
    job.optimizer.step();
    job.plain_step(10);
  });
}

TEST(SecondThreads, ParkedInForwardDuringAWholeStepLeaveTrainingUnharmed) {
  for_each_second_thread([](TwinLoops& job, bool has_thread, bool with_gradients) {
    if (!has_thread) return job.take_step(10);
    const torch::Tensor probe = joined_batch(job.fabric, 99).data;
    const torch::Tensor old_output = job.plain->forward(probe);
    const torch::Tensor old_hidden = job.plain[0]->as<torch::nn::Linear>()->forward(probe).tanh();

    std::atomic<bool> parked_or_done = false;
    std::promise<void> stepped;
    const auto park = [&, resumed = stepped.get_future().share()](int layer, const torch::Tensor&) {
      if (layer != 1) return;
      parked_or_done = true;
      EXPECT_EQ(resumed.wait_for(std::chrono::seconds(20)), std::future_status::ready) << "the step must not wait";
    };
    auto second = std::async(std::launch::async, [&] {
      return unless_refused(with_gradients, [&] { return job.forward(job.fabric.to_device(probe), park); });
    });
    while (!parked_or_done && second.wait_for(std::chrono::microseconds(100)) != std::future_status::ready) {
    }
    EXPECT_NO_THROW(job.take_step(10));
    stepped.set_value();

    if (const auto output = second.get()) {
      // In plain LibTorch, the layers after the pause would have the new weights.
      const auto weights = job.plain->parameters();
      const torch::Tensor mixed_output =
          torch::linear(torch::linear(old_hidden, weights[2], weights[3]).tanh(), weights[4], weights[5]);
      EXPECT_TRUE(near(*output, mixed_output) || near(*output, old_output));
    }
  });
}

TEST(SecondThreads, ThatWaitForALateRankLeaveTrainingUnharmed) {
  // Under fsdp the last rank's second thread needs a gather, which the other ranks are too late to serve before the
  // training thread begins its own collective. The pauses only arrange that: any timing must pass.
  constexpr auto kPause = std::chrono::milliseconds(10);
  for (const bool with_gradients : {false, true}) {
    TwinLoops job;
    job.take_steps(0, with_gradients ? 3 : 0);
    const torch::Tensor probe = joined_batch(job.fabric, 99).data;
    job.optimizer.zero_grad();
    const torch::Tensor loss = job.loss(10);
    std::future<std::optional<torch::Tensor>> second;
    if (job.is_last_rank()) {
      second = std::async(std::launch::async, [&] {
        return unless_refused(with_gradients, [&] { return job.forward(job.fabric.to_device(probe)); });
      });
    }
    std::this_thread::sleep_for(job.is_last_rank() ? kPause : 2 * kPause);
    EXPECT_EQ(job.fabric.all_reduce(7, Reduce::kSum), 7 * job.fabric.world_size());
    job.fabric.backward(loss);
    if (const auto output = second.valid() ? second.get() : std::nullopt) {
      EXPECT_TRUE(near(*output, job.plain->forward(probe)));
    }
    job.optimizer.step();
    job.plain_step(10);
    EXPECT_TRUE(job.weights_match());
  }
}

TEST(SecondThreads, RunningFreelyLeaveTrainingUnharmed) {
  for (const bool on_every_rank : {true, false}) {
    SCOPED_TRACE(on_every_rank ? "on every rank" : "on one rank");
    TwinLoops job;
    // The trained model changes under the second thread, so only a model that stands still has a known output.
    const auto fixed = job.fabric.setup(make_mlp(2), kSmallBuckets);
    const torch::Tensor probe = joined_batch(job.fabric, 99).data;
    const torch::Tensor expected = make_mlp(2)->forward(probe).detach();

    std::atomic<bool> trains = true;
    const auto evaluate = [&] {
      const torch::Tensor input = job.fabric.to_device(probe);
      for (int round = 0; round == 0 || trains; ++round) {
        const bool with_gradients = round % 2 == 1;
        if (const auto output = unless_refused(with_gradients, [&] { return fixed(input); })) {
          ASSERT_TRUE(near(*output, expected));
        }
        if (const auto output = unless_refused(with_gradients, [&] { return job.forward(input); })) {
          ASSERT_TRUE(output->isfinite().all().item<bool>());
        }
        std::this_thread::sleep_for(std::chrono::microseconds(100));  // the ranks may share a core
      }
    };
    std::future<void> second;
    if (on_every_rank || job.is_last_rank()) second = std::async(std::launch::async, evaluate);
    EXPECT_NO_THROW(job.take_steps(0, 12));
    trains = false;
    if (second.valid()) second.get();
    EXPECT_TRUE(job.weights_match());
  }
}

TEST(HandedOverJobs, TrainWithANewThreadForEachStep) {
  for (const bool on_every_rank : {true, false}) {
    SCOPED_TRACE(on_every_rank ? "on every rank" : "on one rank");
    TwinLoops job;
    for (int step = 0; step < 6; ++step) {
      const auto take_step = [&] { job.take_step(step); };
      // Step 4 is back on the thread that launched the job.
      step != 4 && (on_every_rank || job.is_last_rank()) ? run_on_new_thread(take_step) : take_step();
    }
    EXPECT_TRUE(job.weights_match());
  }
}

TEST(HandedOverJobs, TrainWithANewThreadForEachCall) {
  TwinLoops job;
  for (int step = 0; step < 4; ++step) {
    torch::Tensor loss;
    job.optimizer.zero_grad();
    run_on_new_thread([&] { loss = job.loss(step); });
    run_on_new_thread([&] { job.fabric.backward(loss); });
    run_on_new_thread([&] { job.optimizer.step(); });
    job.plain_step(step);
  }
  EXPECT_TRUE(job.weights_match());
}

}  // namespace
}  // namespace heddle::testing
