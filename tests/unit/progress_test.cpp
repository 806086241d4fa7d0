#include <ranges>

#include "logging/progress_bar.h"
#include "os/descriptor.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/scoped_variables.h"
#include "support/scratch_folder.h"

namespace heddle::testing {
namespace {

using detail::progress_line;

TEST(UnitProgress, SaysTheCountTheRateTheTimeLeftAndTheMetrics) {
  EXPECT_EQ(progress_line({"epoch 1", {150, 600}, 50, 10, {{"loss", 0.123456}}}, {}),
            "epoch 1  150/600  25%  5.0/s  1:30 left  loss 0.1235");
  EXPECT_EQ(progress_line({"", {1, 1001}, 1, 4, {}}, {}), "1/1001  0%  4.0 s each  1:06:40 left");
  EXPECT_EQ(progress_line({"", {700}, 700, 2, {}}, {}), "700  350/s  in 0:02");
  EXPECT_EQ(progress_line({"", {0, 0}, 0, 0, {}}, {}), "0/0  100%");
}

TEST(UnitProgress, FitsOneLineOfATerminalOfAnyWidth) {
  EXPECT_EQ(progress_line({"a", {5, 10}, 0, 0, {}}, 26), "a  [#####.....] 5/10  50%");
  for (std::size_t width = 1; width < 120; ++width) {
    const std::string line = progress_line({"é\n", {5, 10}, 5, 1, {{"léss\x1b", 1}}}, width);
    EXPECT_LT(line.size(), width);
    EXPECT_EQ(line.find_first_of("\n\x1b"), std::string::npos);
    EXPECT_FALSE(line.ends_with('\xC3'));
  }
}

TEST(UnitProgress, WalksAnyRangeAndEndsWithOnePlainLine) {
  const auto fabric = launch_job();
  fabric.log("earlier", 1);
  ::testing::internal::CaptureStderr();
  int sum = 0;
  for (const int number : fabric.progress(std::views::iota(1, 5), "sum")) fabric.log("so far", sum += number);
  const std::string shown = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(shown, ::testing::MatchesRegex("sum  4/4  100%  [0-9. /a-z]+  in 0:0.  so far 10\n"));
}

TEST(UnitProgress, GoesOnCountingALoaderFromItsCheckpoint) {
  auto fabric = launch_job();
  const ScratchFolder scratch;
  auto loader = fabric.setup_dataloader(TensorDataset(torch::arange(10)), 2);
  const State state{{"loader", loader}};
  ++loader.begin();
  fabric.save(scratch.path() / "saved", state);
  fabric.load(scratch.path() / "saved", state);
  ::testing::internal::CaptureStderr();
  std::ignore = fabric.progress(loader).begin();
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "2/5  40%\n");
}

TEST(UnitProgress, DrawsOverItselfOnATerminalAndMakesWayForOutput) {
  const auto fabric = launch_job();
  const ScopedVariables kind("TERM=xterm");
  const Descriptor screen(posix_openpt(O_RDWR | O_NOCTTY));
  ASSERT_TRUE(screen && grantpt(screen.get()) == 0 && unlockpt(screen.get()) == 0);
  const Descriptor errors(dup(STDERR_FILENO));
  dup2(Descriptor(open(ptsname(screen.get()), O_WRONLY | O_NOCTTY)).get(), STDERR_FILENO);
  for ([[maybe_unused]] const int number : fabric.progress(std::views::iota(0, 1))) fabric.out() << "";
  dup2(errors.get(), STDERR_FILENO);
  std::string shown;
  for (char character = 0; read(screen.get(), &character, 1) == 1;) shown += character;
  const std::string wipe = "\r\x1b[K";
  EXPECT_THAT(shown, ::testing::StartsWith(wipe + "[" + std::string(30, '.') + "] 0/1  0%" + wipe + wipe + "[" +
                                           std::string(30, '#') + "] 1/1  100%"));
  EXPECT_THAT(shown, ::testing::EndsWith("\r\n"));
}

}  // namespace
}  // namespace heddle::testing
