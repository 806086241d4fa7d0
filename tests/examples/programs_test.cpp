// Runs the examples and the benchmark as a user would, and reads what they print.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "common/scratch_folder.h"
#include "common/subprocess.h"
#include "image_files.h"
#include "paths.h"

namespace examples::test {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::Ge;
using testing::Gt;
using testing::HasSubstr;

std::string output_of(std::vector<std::string> command) {
  command.insert(command.end(), {"--accelerator", "cpu"});
  const auto result = run_program(command);
  EXPECT_EQ(result.status, 0) << result.output;
  return result.output;
}

/// Everything that a command which must fail prints, stderr included.
std::string complaint_of(std::vector<std::string> command) {
  command.insert(command.begin(), {"sh", "-c", R"(exec "$@" --accelerator cpu 2>&1)", "sh"});
  const auto result = run_program(command);
  EXPECT_NE(result.status, 0) << result.output;
  return result.output;
}

std::vector<double> numbers_after(const std::string& label, const std::string& text) {
  std::vector<double> numbers;
  for (size_t at = text.find(label); at != std::string::npos; at = text.find(label, at + 1)) {
    numbers.push_back(std::stod(text.substr(at + label.size())));
  }
  return numbers;
}

TEST(IrisExample, ClassifiesNineInTenHeldOutFlowersOnTwoRanks) {
  const auto output = output_of({kIris, "--devices", "2"});
  EXPECT_THAT(numbers_after("test accuracy", output), ElementsAre(Ge(90)));
  EXPECT_THAT(output, EndsWith(" of 30)\n"));
}

TEST(IrisExample, AnswersATypoWithTheValidNames) {
  EXPECT_THAT(complaint_of({kIris, "--precision", "bf16-mixd"}), HasSubstr("bf16-mixed"));
}

TEST(MultiTaskExample, LearnsOnTwoRanksWhatOneLearnsFromTheJoinedBatch) {
  const auto losses = [](const std::string& devices, const std::string& batch_size) {
    // In fp64, so that 256 steps do not blow rounding differences up.
    return numbers_after("test loss", output_of({kMultiTask, "--devices", devices, "--batch-size", batch_size,
                                                 "--epochs", "4", "--precision", "64-true"}));
  };
  const auto two_ranks = losses("2", "16");
  ASSERT_EQ(two_ranks.size(), 4);
  EXPECT_LT(two_ranks.back(), two_ranks.front() / 2);
  EXPECT_THAT(two_ranks, testing::Pointwise(testing::DoubleNear(2e-5), losses("1", "32")));
}

std::vector<std::string> tiny_gpt_on(const std::filesystem::path& file, const std::vector<std::string>& flags) {
  std::vector<std::string> command = {kGpt,        file,          "--context=8",           "--width=64",
                                      "--depth=2", "--steps=100", "--learning-rate=0.003", "--sample-length=30"};
  command.insert(command.end(), flags.begin(), flags.end());
  return command;
}

TEST(GptExample, LearnsARepeatingTextAlikeUnderEveryStrategy) {
  const ScratchFolder folder;
  const auto file = folder.path() / "text";
  std::ofstream text(file);
  for (int i = 0; i < 281; ++i) text << "warp ";
  text.close();
  const auto alone = output_of(tiny_gpt_on(file, {"--precision=64-true", "--batch-size=8"}));
  EXPECT_THAT(numbers_after("validation loss", alone), ElementsAre(testing::Lt(0.5)));
  EXPECT_THAT(alone, HasSubstr("warp warp"));
  for (const std::string strategy : {"ddp", "zero1", "zero2", "fsdp"}) {
    const auto output = output_of(tiny_gpt_on(
        file, {"--precision=64-true", "--batch-size=4", "--devices=2", "--recompute", "--strategy=" + strategy}));
    EXPECT_THAT(numbers_after("loss", output),
                testing::Pointwise(testing::DoubleNear(2e-4), numbers_after("loss", alone)))
        << strategy;
  }
}

TEST(GptExample, ReadsTokensAndNamesAFileThatHoldsNone) {
  const ScratchFolder folder;
  const auto file = folder.path() / "tokens";
  std::ofstream tokens(file, std::ios::binary);
  for (int i = 0; i < 300; ++i) tokens << "\x2c\x01\x01\x01\x02\x01";  // 300, 257, 258
  tokens.flush();
  EXPECT_THAT(output_of(tiny_gpt_on(file, {"--tokens"})), HasSubstr("300 257 258 300"));
  tokens << 'x' << std::flush;
  EXPECT_THAT(complaint_of(tiny_gpt_on(file, {"--tokens"})), HasSubstr("tokens: has an odd number of bytes"));
}

TEST(ImageClassifierExample, LearnsIdxFilesAndTestsEachImageOnceOnTwoRanks) {
  const ScratchFolder data;
  write_idx_split(data.path(), "train", 650);
  write_idx_split(data.path(), "t10k", 101);
  const auto output =
      output_of({kImageClassifier, "--devices", "2", "--data", data.path(), "--epochs", "5", "--logs", data.path()});
  EXPECT_THAT(output, HasSubstr("epoch 5  step 55/55"));
  std::string headings;
  std::ifstream(data.path() / "lightning_logs/version_0/metrics.csv") >> headings;
  EXPECT_EQ(headings, "images/s,loss,step");
  EXPECT_THAT(output, EndsWith("test accuracy 100.00% (101 of 101)\n"));
}

TEST(ImageClassifierExample, LowersResNet50sLossOnCifar10FilesOnTwoRanks) {
  const ScratchFolder data;
  write_cifar10(data.path(), 4);
  const auto output = output_of({kImageClassifier, "--devices", "2", "--data", data.path(), "--dataset", "cifar10",
                                 "--model", "resnet50", "--batch-size", "10", "--learning-rate", "1e-4", "--max-steps",
                                 "2", "--max-test-images", "3"});
  const auto losses = numbers_after("loss", output);
  ASSERT_EQ(losses.size(), 2);
  EXPECT_LT(losses[1], losses[0]);  // Both steps take the whole training set.
  EXPECT_THAT(output, EndsWith(" of 3)\n"));
}

TEST(ImageClassifierExample, FailsOnATruncatedFileAndNamesIt) {
  const ScratchFolder data;
  write_idx_split(data.path(), "train", 20);
  write_idx_split(data.path(), "t10k", 20);
  const auto file = data.path() / "t10k-images-idx3-ubyte";
  std::filesystem::resize_file(file, 100);
  EXPECT_THAT(complaint_of({kImageClassifier, "--devices", "2", "--data", data.path()}),
              HasSubstr(file.string() + ": is truncated"));
}

TEST(Examples, ResumeFromTheNewestCheckpointToTheSameEnd) {
  const ScratchFolder data;
  write_idx_split(data.path(), "train", 200);
  write_idx_split(data.path(), "t10k", 50);
  std::ofstream text(data.path() / "text");
  for (int i = 0; i < 200; ++i) text << "weft " << i;
  text.close();
  const std::vector<std::vector<std::string>> commands = {
      {kIris, "--epochs=4"},
      {kMultiTask, "--epochs=1", "--batch-size=64"},
      {kImageClassifier, "--data", data.path(), "--epochs=4"},
      {kGpt, data.path() / "text", "--context=8", "--width=16", "--depth=1", "--steps=16", "--strategy=fsdp"}};
  for (std::vector<std::string> command : commands) {
    const ScratchFolder checkpoints;
    command.insert(command.end(), {"--devices=2", "--checkpoints", checkpoints.path(), "--save-every=7"});
    const std::string whole = output_of(command);
    std::filesystem::remove_all(checkpoints.path() / "step-14");
    const std::string resumed = output_of(command);
    EXPECT_THAT(resumed, HasSubstr("resumed from " + (checkpoints.path() / "step-7").string()));
    EXPECT_THAT(resumed, EndsWith(whole.substr(std::min(whole.rfind("test "), whole.rfind("validation ")))))
        << command[0];
  }
}

TEST(GanExample, FindsTheClustersOnTwoRanks) {
  const auto output = output_of({kGan, "--devices", "2"});
  EXPECT_THAT(numbers_after("clusters found", output), ElementsAre(Ge(6)));
  EXPECT_THAT(numbers_after("points in a cluster", output), ElementsAre(Ge(60)));
}

TEST(PpoExample, ReachesAReturnOf450OnTwoRanks) {
  const auto returns = numbers_after("mean return", output_of({kPpo, "--devices", "2"}));
  ASSERT_FALSE(returns.empty());
  EXPECT_LT(returns.front(), 100);
  EXPECT_GE(returns.back(), 450);
}

TEST(EmbeddedExample, LearnsTheSwingUpThroughATrainerThatThrows) {
  const std::string output = output_of({kEmbedded});
  EXPECT_THAT(output, HasSubstr("the trainer threw: a fault on purpose in rank 1 at update 500"));
  EXPECT_THAT(numbers_after("resumed from update", output), ElementsAre(400));
  const auto returns = numbers_after("return from hanging", output);
  ASSERT_FALSE(returns.empty());
  EXPECT_LT(returns.front(), -1000) << "hanging still for 200 ticks earns -1974";
  EXPECT_GT(returns.back(), -600);
  EXPECT_THAT(numbers_after("worst delay of the control loop", output), ElementsAre(Gt(0)));
}

TEST(DeviceBenchmarkExample, PrintsARowForEachPrecisionWithAtLeastAdamsMemory) {
  const auto result =
      run_program({kDeviceBenchmark, "--models=mlp", "--seconds=0.01", "--precisions", "32-true", "64-true"});
  ASSERT_EQ(result.status, 0);
  constexpr double kMillionParameters = ((785 * 256) + (257 * 128) + (129 * 10)) / 1e6;
  for (const auto& [precision, bytes] : {std::pair("32-true", 16), {"64-true", 32}}) {
    const std::string row = result.output.substr(result.output.find(std::string("| mlp | cpu | ") + precision) + 20);
    EXPECT_GT(std::stod(row.substr(row.find("| ") + 2)), 0);
    EXPECT_GT(std::stod(row.substr(row.find("| ", row.find("| ") + 2) + 2)), bytes * kMillionParameters);
  }
}

TEST(Benchmark, TimesTheSameModelWithAndWithoutHeddle) {
  const auto plain = run_program({kBench, "iris", "--plain"});
  ASSERT_EQ(plain.status, 0);
  const auto output = plain.output + output_of({kBench, "iris", "--devices", "2"});
  constexpr int kParameters = (5 * 32) + (33 * 16) + (17 * 3);
  EXPECT_THAT(numbers_after(R"("ranks":)", output), ElementsAre(1, 2));
  EXPECT_THAT(numbers_after(R"("parameters":)", output), ElementsAre(kParameters, kParameters));
  EXPECT_THAT(numbers_after(R"("ms_per_step":)", output), ElementsAre(Gt(0), Gt(0)));
}

}  // namespace
}  // namespace examples::test
