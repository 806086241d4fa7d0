#include <deque>

#include "checkpoint/folders.h"
#include "checkpoint/format/pack.h"
#include "support/expect.h"
#include "support/job.h"

// States of very many small things, which a checkpoint keeps in packs.
namespace heddle::testing {
namespace {

using namespace std::string_literals;

struct Transition {
  torch::Tensor observation;
  std::int64_t action = 0;
  float reward = 0;
  bool done = false;
  std::optional<std::string> note;
  std::vector<int> path;
  State state() {
    return {{"observation", observation},
            {"action", action},
            {"reward", reward},
            {"done", done},
            {"note", note},
            {"path", path}};
  }
};

/// Elements differ in their shapes and in the keys that they have. The last few are too large for a pack.
std::deque<Transition> transitions(int count, int first, torch::Device device = torch::kCPU) {
  std::deque<Transition> buffer;
  for (int index = 0; index < count; ++index) {
    const int number = first + index;
    const int size = index + 3 < count ? number % 4 : 5000;
    buffer.push_back({torch::arange(number, number + (2 * size), device).view({2, size}).t(), -number,
                      static_cast<float>(number) / 8, number % 7 == 0,
                      number % 3 == 0 ? std::optional(std::string(size, '\xff')) : std::nullopt,
                      std::vector<int>(size, number)});
  }
  return buffer;
}

::testing::AssertionResult are_same(const std::deque<Transition>& actual, const std::deque<Transition>& expected) {
  const auto same = [](const Transition& one, const Transition& other) {
    return one.observation.equal(other.observation) &&
           std::tie(one.action, one.reward, one.done, one.note, one.path) ==
               std::tie(other.action, other.reward, other.done, other.note, other.path);
  };
  const auto difference = std::ranges::mismatch(actual, expected, same);
  if (difference.in1 == actual.end() && difference.in2 == expected.end()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "they differ from element " << difference.in1 - actual.begin();
}

class CheckpointPacks : public ::testing::Test {
 protected:
  Fabric fabric_ = launch_job();
  ScratchFolder folder_;
  fs::path path_ = folder_.path() / "checkpoint";
};

TEST_F(CheckpointPacks, AReplayBufferComesBackExactlyAndDoesNotGrowTheManifest) {
  std::vector<std::uintmax_t> manifest_bytes;
  for (const int count : {1000, 4000}) {
    auto saved = transitions(count, 0);
    fabric_.save(path_, {{"buffer", saved}}, {.background = true});
    saved.clear();
    std::deque<Transition> loaded;
    fabric_.load(path_, {{"buffer", loaded}});
    EXPECT_TRUE(are_same(loaded, transitions(count, 0)));
    manifest_bytes.push_back(fs::file_size(path_ / "manifest.json"));
  }
  EXPECT_LT(manifest_bytes[1], manifest_bytes[0] + 1000);
}

TEST_F(CheckpointPacks, OnlyAStateThatNeedsThemLeavesFormatOneAndAModelIsNeverPacked) {
  auto few = transitions(100, 0);
  const auto model = std::make_shared<torch::nn::Module>();
  for (int index = 0; index < 5000; ++index) model->register_buffer(c10::str("b", index), torch::tensor(index));
  fabric_.save(path_, {{"buffer", few}, {"model", model}});
  EXPECT_TRUE(contains(bytes_in(path_ / "manifest.json"), {"\"version\":1,"}));

  auto many = transitions(1000, 0);
  fabric_.save(path_, {{"buffer", many}, {"model", model}});
  EXPECT_TRUE(contains(bytes_in(path_ / "manifest.json"), {"\"version\":2,"}));
  model->buffers().back().zero_();
  fabric_.load_weights(path_, model);
  EXPECT_EQ(model->buffers().back().item<int>(), 4999);
}

TEST_F(CheckpointPacks, TensorsLoadInPlaceUnlessTheyShareMemoryThatWasSavedApart) {
  std::vector<torch::Tensor> saved = torch::arange(5000.0).unbind();
  fabric_.save(path_, {{"all", saved}});
  const auto whole = torch::zeros({5000}, torch::kDouble);
  std::vector<torch::Tensor> views = whole.unbind();
  fabric_.load(path_, {{"all", views}});
  EXPECT_TRUE(near(whole, torch::arange(5000), 0));

  std::vector<torch::Tensor> shared = torch::zeros({5000}).unbind();
  shared[4999] = shared[4998];
  fabric_.load(path_, {{"all", shared}});
  EXPECT_TRUE(near(torch::stack(shared), torch::arange(5000), 0));
}

TEST_F(CheckpointPacks, WhatDoesNotFitIsNamedByItsWholeKeyAndNothingIsLoaded) {
  std::vector<std::tuple<int, int>> saved(3000, {1, 2});
  std::get<0>(saved.back()) = 1000;
  int step = 5;
  fabric_.save(path_, {{"pairs", saved}, {"step", step}});

  std::vector<std::tuple<std::int8_t, int>> narrow;
  EXPECT_TRUE(throws<CheckpointError>([&] { fabric_.load(path_, {{"pairs", narrow}, {"step", step}}); },
                                      {"pairs/2999/0: 1000 does not fit"}));
  EXPECT_TRUE(narrow.empty());
  std::vector<std::tuple<int>> shorter;
  const Mismatches extra = fabric_.load(path_, {{"pairs", shorter}, {"step", step}}, {.strict = false});
  EXPECT_THAT(extra.extra, ::testing::AllOf(::testing::SizeIs(3000), ::testing::Contains("pairs/2999/1")));
  std::vector<std::tuple<int, int, int>> longer;
  EXPECT_EQ(fabric_.load(path_, {{"pairs", longer}, {"step", step}}, {.strict = false}).missing.size(), 3000);
  EXPECT_EQ(fabric_.load(path_, {{"step", step}}, {.strict = false}).extra.size(), 6001);
  EXPECT_TRUE(fabric_.load(path_, {{"step", step}}, {.partial = true}).empty());
}

TEST_F(CheckpointPacks, TwoThingsOfOneNameFailTheSave) {
  for (const char* name : {"a/1", "a/4999"}) {
    torch::OrderedDict<std::string, std::deque<int>> lists{{"a", std::deque<int>(5000)}, {name, {}}};
    EXPECT_TRUE(throws<Error>([&] { fabric_.save(path_, {{"lists", lists}}); }, {"both named", name}));
  }
  EXPECT_FALSE(fs::exists(path_));
}

// The bytes follow docs/checkpoint-format.md. Every later release must read them.
TEST(CheckpointPackLayout, IsAsDocumentedAndDamageIsRefused) {
  const std::string bytes =
      "\1ni\x08\0\xfe\xff\xff\xff\xff\xff\xff\xff"
      "\2xsf\x08\0\0\0\0\0\0\0\xf0\x3f"
      "\1ss\2\0hi"
      "\1bb\1\0\1"
      "\1tt\x0a\0\2U8\2\1\0\2\0\7\x09"s;
  const checkpoint::PackIndex index(bytes);
  const auto record = [&](std::string_view key) { return index.at(index.find(key).value()); };
  EXPECT_EQ(record("n").value(), checkpoint::Scalar(std::int64_t{-2}));
  EXPECT_EQ(record("xs").value(), checkpoint::Scalar(1.0));
  EXPECT_EQ(record("s").value(), checkpoint::Scalar("hi"s));
  EXPECT_EQ(record("b").value(), checkpoint::Scalar(true));
  EXPECT_THAT(record("t").tensor().shape, ::testing::ElementsAre(1, 2));
  EXPECT_EQ(record("t").tensor().bytes, "\7\x09");
  EXPECT_FALSE(index.find("x"));

  const std::vector<std::pair<std::string, std::string>> damaged = {{bytes.substr(0, bytes.size() - 1), "cut short"},
                                                                    {bytes + "\1b?\0\0"s, "unknown kind"},
                                                                    {bytes + "\1bs\0\0"s, "both named \"b\""},
                                                                    {"\1tt\6\0\2U8\1\2\0"s, "its shape needs"}};
  for (const auto& each : damaged)
    EXPECT_TRUE(throws<CheckpointError>([&] { std::ignore = checkpoint::PackIndex(each.first); }, {each.second}));
}

TEST(CheckpointRanks, EachRankGetsItsOwnReplayBufferBack) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const int rank = fabric.global_rank();
  // In turn, rank 0 and the others have too few for a pack.
  for (const int count : {rank == 0 ? 10 : 1000, rank == 1 ? 10 : 1000}) {
    auto own = transitions(count, rank, fabric.device());
    auto common = transitions(1000, 0);
    const State state{{"own", own}, {"common", common}};
    fabric.save(folder / "checkpoint", state);
    own.clear();
    common.clear();
    fabric.load(folder / "checkpoint", state);
    EXPECT_EQ(own.back().observation.device(), fabric.device());
    EXPECT_TRUE(are_same(common, transitions(1000, 0)));
    const auto expected = transitions(count, rank, fabric.device());
    const auto stacked = [](const std::deque<Transition>& buffer) {
      std::vector<torch::Tensor> all;
      all.reserve(buffer.size());
      for (const Transition& each : buffer) all.push_back(each.observation.cpu());
      return torch::cat(all);
    };
    EXPECT_TRUE(near(stacked(own), stacked(expected), 0));
    EXPECT_EQ(own[count - 4].action, expected[count - 4].action);
  }
}

}  // namespace
}  // namespace heddle::testing
