// Images, histograms and text on their way to a logger. tests/interop has TensorBoard read them.

#include "checkpoint/folders.h"
#include "logging/event_file.h"
#include "support/notices.h"

namespace heddle::testing::media {
namespace {

using ::testing::ElementsAre;
using torch::Tensor;

struct OnlyNumbers : Logger {
  void log_metrics(const std::map<std::string, double>& /*metrics*/, std::int64_t /*step*/) override {}
};

struct Keeper : OnlyNumbers {
  bool log_media(const std::string& name, const Media& media, std::int64_t step) override {
    calls.push_back(c10::str(name, '@', step));
    kept.push_back(media);
    return true;
  }
  [[nodiscard]] const Tensor& pixels(std::size_t i) const { return std::get<Media::Image>(kept.at(i).value).pixels; }
  [[nodiscard]] const auto& histogram(std::size_t i) const { return std::get<Media::Histogram>(kept.at(i).value); }

  std::vector<std::string> calls;
  std::vector<Media> kept;
};

struct UnitMedia : ::testing::Test {
  /// Runs a job to its end, and returns its notices.
  static std::string run(const std::vector<std::shared_ptr<Logger>>& loggers,
                         const std::function<void(Fabric&)>& work) {
    ::testing::internal::CaptureStderr();
    {
      auto fabric = launch_job();
      for (const auto& logger : loggers) fabric.add_logger(logger);
      EXPECT_NO_THROW(work(fabric));
    }
    return ::testing::internal::GetCapturedStderr();
  }

  std::shared_ptr<Keeper> keeper = std::make_shared<Keeper>();
};

TEST_F(UnitMedia, ImagesArriveAsTheyWereWhenLoggedAndABatchAsAGrid) {
  const Tensor colours = torch::arange(24, torch::kByte).view({3, 2, 4});
  const std::string notices = run({keeper, std::make_shared<OnlyNumbers>()}, [&](Fabric& fabric) {
    Tensor changing = colours.clone();
    fabric.log_image("colours", changing, 7);
    changing.zero_();
    fabric.log_image("grey", torch::tensor({{0.0, 0.2, 1.0}}, torch::requires_grad()));
    fabric.log_image("batch", torch::tensor({1, 2, 3}, torch::kByte).view({3, 1, 1, 1}));
    fabric.log_image("mask", torch::eye(2).to(torch::kBool));
  });
  EXPECT_EQ(notices, "");
  EXPECT_THAT(keeper->calls, ElementsAre("colours@7", "grey@0", "batch@0", "mask@0"));
  EXPECT_TRUE(near(keeper->pixels(0), colours.permute({1, 2, 0}), 0));
  EXPECT_TRUE(near(keeper->pixels(1), torch::tensor({0, 51, 255}).view({1, 3, 1}), 0));
  EXPECT_TRUE(
      near(keeper->pixels(2).squeeze(2), torch::tensor({{1, 0, 0, 2}, {0, 0, 0, 0}, {0, 0, 0, 0}, {3, 0, 0, 0}}), 0));
  EXPECT_TRUE(near(keeper->pixels(3).squeeze(2), 255 * torch::eye(2), 0));
}

TEST_F(UnitMedia, AHistogramCountsEveryFiniteValue) {
  constexpr double kLargest = std::numeric_limits<double>::max();
  const std::string notices = run({keeper}, [&](Fabric& fabric) {
    fabric.log_histogram("ramp", torch::arange(64 * 2000).view({64, 2000}).t());
    fabric.log_histogram("constant", torch::full({5}, 2, torch::kBFloat16));
    fabric.log_histogram("extremes", torch::tensor({-kLargest, kLargest}, torch::kDouble));
  });
  EXPECT_EQ(notices, "");
  EXPECT_EQ(keeper->histogram(0).counts, std::vector<std::int64_t>(64, 2000));
  EXPECT_EQ(keeper->histogram(0).max, 127999);
  EXPECT_EQ(keeper->histogram(0).sum, 127999.0 * 64000);
  EXPECT_THAT(keeper->histogram(1).counts, ElementsAre(5));
  EXPECT_EQ(keeper->histogram(1).sum_of_squares, 20);
  EXPECT_EQ(keeper->histogram(2).counts.front(), 1);
  EXPECT_EQ(keeper->histogram(2).counts.back(), 1);
}

TEST_F(UnitMedia, WhatIsLostGetsOneNotice) {
  const auto twice = [](const std::function<void(Fabric&)>& work) {
    return [work](Fabric& fabric) {
      for (int i = 0; i < 2; ++i) work(fabric);
    };
  };
  const Tensor odd = torch::tensor({{-1.F, NAN, INFINITY, 1.F}});
  EXPECT_TRUE(is_one_notice(run({keeper}, twice([&](Fabric& fabric) { fabric.log_image("tanh", odd); })),
                            {"\"tanh\"", "clamped"}));
  EXPECT_TRUE(near(keeper->pixels(0).flatten(), torch::tensor({0, 0, 255, 255}), 0));
  EXPECT_TRUE(is_one_notice(run({keeper}, twice([&](Fabric& fabric) { fabric.log_histogram("grad", odd); })),
                            {"\"grad\"", "2 of its 4"}));
  EXPECT_EQ(keeper->histogram(2).sum_of_squares, 2);

  const ScratchFolder scratch;
  const auto log_text = twice([](Fabric& fabric) { fabric.log_text("sample", "hello"); });
  EXPECT_TRUE(is_one_notice(run({}, log_text), {"No logger takes the text \"sample\""}));
  EXPECT_TRUE(is_one_notice(run({csv_logger(scratch.path()), std::make_shared<OnlyNumbers>()}, log_text),
                            {"No logger takes the text \"sample\""}));
}

TEST_F(UnitMedia, NamesWhatItCannotLog) {
  auto fabric = launch_job();
  const auto refuses_image = [&](const Tensor& image, const std::string& part) {
    return throws<UsageError>([&] { fabric.log_image("x", image); }, {"\"x\"", part});
  };
  EXPECT_TRUE(refuses_image({}, "undefined"));
  EXPECT_TRUE(refuses_image(torch::ones({5}), "[H, W]"));
  EXPECT_TRUE(refuses_image(torch::ones({0, 3, 2, 2}), "not empty"));
  EXPECT_TRUE(refuses_image(torch::ones({8, 8, 3}), "permute"));
  EXPECT_TRUE(refuses_image(torch::ones({2, 2}, torch::kLong), "torch::kByte"));
  EXPECT_TRUE(refuses_image(torch::ones({1, 65536}), "65,535"));
  EXPECT_TRUE(refuses_image(torch::ones({}).expand({3, 5000, 5000}), "48 MiB"));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.log_histogram("x", torch::ones({0})); }, {"at least one"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.log_histogram("x", torch::eye(2).to_sparse()); }, {"not dense"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.log_text("x", std::string((8 << 20) + 1, 'a')); }, {"8 MiB"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.log_text("", "a"); }, {"needs a name"}));
  fabric.log("loss", 1);
  EXPECT_TRUE(throws<UsageError>([&] { fabric.log_histogram("loss", torch::ones({2})); }, {"\"loss\"", "metric"}));
}

TEST_F(UnitMedia, APlanLogsOnceACallWithThatCallsValues) {
  const std::string notices = run({keeper}, [&](Fabric& fabric) {
    const auto compiled = fabric.compile(
        [&](const Tensor& level) {
          fabric.log_image("image", (level / 255).expand({2, 2}));
          fabric.log_histogram("histogram", level + 1);
          fabric.log_text("text", "fixed");
        },
        {.strict = true});
    for (int call = 0; call < 6; ++call) compiled(torch::full({1}, call, torch::kFloat));
  });
  EXPECT_EQ(notices, "");
  ASSERT_EQ(keeper->kept.size(), 18);
  for (int call = 0; call < 6; ++call) {
    EXPECT_TRUE(near(keeper->pixels(3 * call), torch::full({2, 2, 1}, call), 0));
    EXPECT_EQ(keeper->histogram((3 * call) + 1).sum, call + 1);
    EXPECT_EQ(std::get<std::string>(keeper->kept[(3 * call) + 2].value), "fixed");
  }
}

TEST(UnitEventText, KeepsUtf8AndSpellsOutOtherBytes) {
  const std::string valid = "a\n\xC3\xA9\xE2\x82\xAC\xF0\x9F\x98\x80";
  EXPECT_EQ(events::as_utf8(valid), valid);
  // A NUL, a lone continuation, an overlong slash, a surrogate, a code beyond the last, and a character cut short.
  EXPECT_EQ(events::as_utf8(std::string(1, '\0') + "\x80\xC0\xAF\xED\xA0\x80\xF4\x90\x80\x80\xE2\x82"),
            R"(\x00\x80\xc0\xaf\xed\xa0\x80\xf4\x90\x80\x80\xe2\x82)");
}

}  // namespace
}  // namespace heddle::testing::media
