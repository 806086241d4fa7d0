// One program, with its ranks as processes and as threads.

#include "base/text.h"
#include "process/jobs.h"

namespace heddle::testing::either_launch {
namespace {

std::string output_of_trainer(const std::string& variables) {
  RunningProgram job(with("HEDDLE_DEVICES=2 " + variables, program("heddle_trainer")));
  EXPECT_EQ(job.wait(), 0) << job.errors();
  return job.out();
}

class ProcessEitherLaunch : public ::testing::TestWithParam<const char*> {};

// The trainer has dropout, noise on its inputs and a shuffled loader, and 60 steps are more than two epochs.
TEST_P(ProcessEitherLaunch, ThreadsAndProcessesResumeEachOtherBitForBit) {
  const std::vector<std::string> expected =
      texts_after("weights ", output_of_trainer(concat(GetParam(), " TRAINER_STEPS=60")));
  ASSERT_THAT(expected, ::testing::SizeIs(2));

  const ScratchFolder folder;
  const std::string settings = concat(GetParam(), " TRAINER_CHECKPOINTS=", folder.path());
  output_of_trainer(settings + " TRAINER_STEPS=20 TRAINER_THREADS=1");
  EXPECT_EQ(occurrences(output_of_trainer(settings + " TRAINER_STEPS=40"), " loss "), 2) << "steps 30 and 40";
  const std::string last = output_of_trainer(settings + " TRAINER_STEPS=60 TRAINER_THREADS=1");
  EXPECT_EQ(occurrences(last, " loss "), 2) << "steps 50 and 60";
  EXPECT_EQ(occurrences(last, "pid "), 1) << "one process";
  EXPECT_EQ(texts_after("weights ", last), expected);
}

INSTANTIATE_TEST_SUITE_P(
    , ProcessEitherLaunch,
    ::testing::Values("HEDDLE_STRATEGY=ddp TRAINER_COMPILE=1 TRAINER_WORKERS=2",
                      "HEDDLE_STRATEGY=ddp HEDDLE_PRECISION=bf16-true OMP_NUM_THREADS=2",
                      "HEDDLE_STRATEGY=zero1 HEDDLE_PRECISION=16-mixed",
                      "HEDDLE_STRATEGY=zero2 HEDDLE_PRECISION=64-true TRAINER_COMPILE=1",
                      "HEDDLE_STRATEGY=fsdp HEDDLE_PRECISION=bf16-mixed TRAINER_WORKERS=1",
                      "HEDDLE_STRATEGY=fsdp HEDDLE_PRECISION=16-true HEDDLE_NON_FINITE_LOSS=skip"));

}  // namespace
}  // namespace heddle::testing::either_launch
