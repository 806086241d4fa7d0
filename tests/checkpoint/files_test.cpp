#include <unistd.h>

#include <iomanip>

#include <c10/util/ScopeExit.h>

#include "checkpoint/file.h"
#include "checkpoint/folders.h"
#include "checkpoint/format/checksum.h"
#include "checkpoint/series.h"
#include "process/jobs.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

using ::testing::ElementsAre;

class CheckpointFiles : public ::testing::Test {
 protected:
  void save(const fs::path& path, int step, SaveOptions options = {}) {
    step_ = step;
    fabric_.save(path, state_, options);
  }
  int load(const fs::path& path) {
    fabric_.load(path, state_);
    return step_;
  }
  /// As a program that knows the format would.
  void edit_manifest(const std::string& old_text, const std::string& new_text) {
    std::string text = bytes_in(path_ / "manifest.json");
    text.replace(text.find(old_text), old_text.size(), new_text);
    text.replace(13, 16, concat(std::hex, std::setfill('0'), std::setw(16), checkpoint::checksum_of(text.substr(29))));
    write_bytes(path_ / "manifest.json", text);
  }

  /// Gives a field of a checkpoint's manifest another number, or with none removes the field.
  void set_field(const fs::path& checkpoint, const std::string& name, std::optional<std::int64_t> number) {
    const fs::path usual = std::exchange(path_, checkpoint);
    const std::string text = bytes_in(path_ / "manifest.json");
    const std::size_t start = text.find('"' + name + '"');
    edit_manifest(text.substr(start, text.find(',', start) + 1 - start),
                  number ? concat('"', name, "\":", *number, ',') : "");
    path_ = usual;
  }
  /// What saves under these names print, as a job of their own.
  std::string notices_of_saving(const fs::path& folder, std::initializer_list<const char*> names, int keep_last) {
    auto fabric = launch_job();
    ::testing::internal::CaptureStderr();
    for (const char* name : names) fabric.save(folder / name, {}, {.background = true, .keep_last = keep_last});
    fabric.finish_saving();
    return ::testing::internal::GetCapturedStderr();
  }

  Fabric fabric_ = launch_job();
  ScratchFolder scratch_;
  fs::path folder_ = scratch_.path();
  fs::path path_ = folder_ / "checkpoint";
  torch::nn::Sequential model_ = make_mlp();
  int step_ = 0;
  State state_{{"model", model_}, {"step", step_}};
};

TEST_F(CheckpointFiles, EveryOneOfAThousandBitFlipsAndTruncationsIsDetectedAndItsFileNamed) {
  save(path_, 1);
  step_ = 2;
  fabric_.copy_weights(make_mlp(2), model_);
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const fs::path file = trial % 2 == 0 ? path_ / "manifest.json" : data_file_in(path_);
    const std::string whole = bytes_in(file);
    std::string damaged = whole;
    const std::size_t position = random() % whole.size();
    if (random() % 4 == 0) {
      damaged.resize(position);
    } else {
      damaged[position] ^= static_cast<char>(1 << (random() % 8));
    }
    write_bytes(file, damaged);
    ASSERT_TRUE(throws<CheckpointError>([&] { load(path_); }, {file})) << "trial " << trial;
    write_bytes(file, whole);
  }
  EXPECT_EQ(step_, 2);
  EXPECT_TRUE(all_near(model_->parameters(), make_mlp(2)->parameters(), 0));
  EXPECT_EQ(load(path_), 1);
}

TEST_F(CheckpointFiles, DamageIsFoundInEveryBlockOfALargeFile) {
  auto large = torch::rand({5'000'000});
  fabric_.save(path_, {{"large", large}});
  const std::string whole = bytes_in(data_file_in(path_));
  for (const std::size_t position : {std::size_t{(8 << 20) - 1}, std::size_t{8 << 20}, whole.size() - 1}) {
    std::string damaged = whole;
    damaged[position] ^= 1;
    write_bytes(data_file_in(path_), damaged);
    EXPECT_TRUE(throws<CheckpointError>([&] { fabric_.load(path_, {{"large", large}}); }, {"checksum"}));
  }
}

TEST_F(CheckpointFiles, APathThatHoldsSomethingElseIsNeverOverwritten) {
  write_bytes(folder_ / "file", "mine");
  fs::create_directories(folder_ / "site");
  write_bytes(folder_ / "site/manifest.json", R"({"name": "mine"})");
  for (const fs::path& path : {folder_ / "file", folder_ / "site", folder_}) {
    EXPECT_TRUE(throws<CheckpointError>([&] { save(path, 1); }, {path, "does not overwrite"}));
  }
  EXPECT_THAT(names_in(folder_), ElementsAre("file", "site"));
  EXPECT_EQ(bytes_in(folder_ / "file"), "mine");
  EXPECT_EQ(bytes_in(folder_ / "site/manifest.json"), R"({"name": "mine"})");
}

TEST_F(CheckpointFiles, ASaveReplacesOnlyItsOwnFilesAndClearsWhatAKilledOneLeft) {
  fs::create_directory(path_);
  save(path_ / "", 1);
  write_bytes(path_ / "notes.txt", "mine");
  write_bytes(path_ / "heddle-0123456789abcdef-rank7.safetensors", "half");
  fs::create_directory(folder_ / ".step-1.heddle-partial");
  write_bytes(folder_ / ".step-1.heddle-partial/heddle-0123456789abcdef.json", "half");
  save(path_, 2);
  save(folder_ / "step-20", 20);
  EXPECT_EQ(load(path_), 2);
  EXPECT_THAT(names_in(path_), ElementsAre(::testing::EndsWith("rank0.safetensors"), "manifest.json", "notes.txt"));
  EXPECT_THAT(names_in(folder_), ElementsAre("checkpoint", "step-20"));
}

TEST_F(CheckpointFiles, AFolderThatIsNotWritableOrIsBeingSavedToThrows) {
  save(path_, 1);
  {
    auto other_save = checkpoint::File::open_folder(path_);
    ASSERT_TRUE(other_save.try_lock());
    EXPECT_TRUE(throws<CheckpointError>([&] { save(path_, 2); }, {"Another process is saving"}));
  }
  const uid_t user = geteuid();
  const auto restore = c10::make_scope_exit([&] {
    EXPECT_EQ(seteuid(user), 0);
    for (const fs::path& folder : {folder_, path_}) fs::permissions(folder, fs::perms(0755));
  });
  for (const fs::path& folder : {path_, folder_}) fs::permissions(folder, fs::perms(0555));
  ASSERT_EQ(seteuid(user == 0 ? 65534 : user), 0);  // root may write anywhere
  EXPECT_TRUE(throws<CheckpointError>([&] { save(path_, 2); }, {path_, "Permission denied"}));
  EXPECT_TRUE(throws<CheckpointError>([&] { save(folder_ / "new", 2); }, {"Permission denied"}));
  EXPECT_TRUE(
      throws<CheckpointError>([&] { fabric_.save_weights(folder_ / "new.pt", model_); }, {"Permission denied"}));
}

TEST_F(CheckpointFiles, KeepLastPrunesItsOwnSeriesAndTheNewestIntactOneIsFound) {
  EXPECT_FALSE(fabric_.newest_checkpoint(folder_ / "nothing yet"));
  save(folder_ / "best", 0);
  EXPECT_EQ(fabric_.newest_checkpoint(folder_ / "best"), folder_ / "best");
  for (const int step : {8, 9, 10, 11}) save(folder_ / ("step-" + std::to_string(step)), step, {.keep_last = 3});
  EXPECT_THAT(names_in(folder_), ElementsAre("best", "step-10", "step-11", "step-9"));
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-11");

  fs::resize_file(data_file_in(folder_ / "step-11"), 100);
  write_bytes(folder_ / "step-10/manifest.json", "");
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-9");
  EXPECT_TRUE(contains(::testing::internal::GetCapturedStderr(), {"Passing over", "step-11", "step-10/manifest.json"}));
  save(folder_ / "step-10", 10);
  EXPECT_EQ(load(*fabric_.newest_checkpoint(folder_)), 10);
}

TEST_F(CheckpointFiles, KeepLastLeavesAnotherRunAlone) {
  for (const char* name : {"fold1-step9", "fold2-step1", "fold2-step2"}) save(folder_ / name, 0, {.keep_last = 1});
  EXPECT_THAT(names_in(folder_), ElementsAre("fold1-step9", "fold2-step2"));
}

TEST_F(CheckpointFiles, KeepLastLetsTheEpochVaryToo) {
  const auto names = {"run2-step-100", "epoch=1-step=200", "epoch=2-step=400", "epoch=10-step=2000", "step-100"};
  EXPECT_EQ(notices_of_saving(folder_, names, 2), "");
  EXPECT_THAT(names_in(folder_), ElementsAre("epoch=10-step=2000", "epoch=2-step=400", "run2-step-100", "step-100"));

  using checkpoint::series_of;
  EXPECT_EQ(series_of("net_epoch03_step7.ckpt"), series_of("net_epoch12_step80.ckpt"));
  EXPECT_EQ(series_of("myEpoch-3-it-7"), series_of("myEpoch-4-it-8"));
  EXPECT_NE(series_of("run1-epoch3-step7"), series_of("run2-epoch3-step7"));
  EXPECT_NE(series_of("run1-epoch3"), series_of("run2-epoch3"));
  EXPECT_NE(series_of("epoch=1-loss=1.30"), series_of("epoch=2-loss=1.10"));
  EXPECT_EQ(series_of("epoch3.400"), series_of("epoch4.500"));
  EXPECT_NE(series_of("epochs10-step7"), series_of("epochs20-step7"));
  EXPECT_NE(series_of("nepoch10-step7"), series_of("nepoch20-step7"));
  EXPECT_NE(series_of("max_epoch=10-epoch=1-step=7"), series_of("max_epoch=20-epoch=1-step=7"));
}

TEST_F(CheckpointFiles, KeepLastWarnsOnceWhereTheNamesKeepItFromMatching) {
  const std::string losses =
      notices_of_saving(folder_ / "a", {"step=1-loss=0.9", "step=2-loss=0.7", "step=3-loss=0.5", "step=4-loss=0.4"}, 2);
  EXPECT_TRUE(contains(losses, {"keep_last", "step=3-loss=0.5", "epoch=3-step=400"}));
  EXPECT_EQ(occurrences(losses, "[heddle]"), 1);
  EXPECT_EQ(names_in(folder_ / "a").size(), 4);
  EXPECT_TRUE(contains(notices_of_saving(folder_ / "b", {"v-3fa9", "v-b07c", "v-1d2e"}, 1), {"keep_last"}));
  EXPECT_TRUE(contains(notices_of_saving(folder_ / "c", {"latest"}, 3), {"keep_last", "no number"}));
  EXPECT_EQ(notices_of_saving(folder_ / "d", {"actor-1", "critic-1", "target-1", "run1-step-5", "run2-step-1"}, 1), "");
}

TEST_F(CheckpointFiles, AClockThatStepsBackChangesNeitherWhatIsKeptNorWhatIsNewest) {
  constexpr std::int64_t kFuture = 4'000'000'000'000'000'000;
  for (const int step : {1, 2}) {
    save(folder_ / concat("step-", step), step);
    for (const char* field : {"saved_at", "sequence"})
      set_field(folder_ / concat("step-", step), field, kFuture + step);
  }
  for (const int step : {3, 4}) save(folder_ / concat("step-", step), step, {.keep_last = 2});
  EXPECT_THAT(names_in(folder_), ElementsAre("step-3", "step-4"));
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-4");
  save(folder_ / "step-3", 5);
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-3");
}

TEST_F(CheckpointFiles, CheckpointsWithoutASequenceAreTheOlderAndGoByTheirTimes) {
  for (const int step : {2, 1}) {
    save(folder_ / concat("step-", step), step);
    set_field(folder_ / concat("step-", step), "sequence", std::nullopt);
    set_field(folder_ / concat("step-", step), "saved_at", 4'000'000'000'000'000'000 + step);
  }
  EXPECT_EQ(load(*fabric_.newest_checkpoint(folder_)), 2);
  save(folder_ / "step-3", 3, {.keep_last = 2});
  EXPECT_THAT(names_in(folder_), ElementsAre("step-2", "step-3"));
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-3");

  save(folder_ / "elsewhere/step-4", 4);
  fs::rename(folder_ / "elsewhere/step-4", folder_ / "step-4");
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-4");
}

TEST_F(CheckpointFiles, ACheckpointThatCannotBeOpenedIsPassedOverAndNeverRemoved) {
  const uid_t user = geteuid();
  fs::permissions(folder_, fs::perms::all);
  const auto restore = c10::make_scope_exit([&] {
    fs::permissions(folder_ / "step-2", fs::perms::owner_all);
    fs::permissions(folder_ / "lost+found", fs::perms::owner_all);
    EXPECT_EQ(seteuid(user), 0);
  });
  ASSERT_EQ(seteuid(user == 0 ? 65534 : user), 0);  // root may read anything
  for (const int step : {1, 2, 3, 4, 5}) save(folder_ / concat("step-", step), step);
  fs::create_directory(folder_ / "lost+found");
  for (const fs::path& closed : {folder_ / "lost+found", folder_ / "step-2", folder_ / "step-3/manifest.json",
                                 data_file_in(folder_ / "step-4")}) {
    fs::permissions(closed, fs::perms::none);
  }
  fs::rename(folder_ / "step-5/manifest.json", folder_ / "step-5/moved");
  fs::create_symlink("moved", folder_ / "step-5/manifest.json");

  ::testing::internal::CaptureStderr();
  EXPECT_EQ(fabric_.newest_checkpoint(folder_), folder_ / "step-1");
  const std::string notices = ::testing::internal::GetCapturedStderr();
  EXPECT_TRUE(contains(notices, {"step-2", "step-3", "step-4", "step-5", "Permission denied"}));
  EXPECT_EQ(occurrences(notices, "Passing over"), 4);
  save(folder_ / "step-6", 6, {.keep_last = 2});
  EXPECT_THAT(names_in(folder_), ElementsAre("lost+found", "step-2", "step-3", "step-4", "step-5", "step-6"));
}

TEST_F(CheckpointFiles, WeightsKeepTheModeOfTheirFileAndGoThroughLinks) {
  for (const std::string extension : {".pt", ".safetensors"}) {
    const fs::path link = folder_ / ("latest" + extension);
    const fs::path file = folder_ / ("store/model" + extension);
    fs::create_symlink("between" + extension, link);
    fs::create_symlink("store/model" + extension, folder_ / ("between" + extension));
    fabric_.save_weights(link, make_mlp(2));
    fs::permissions(file, fs::perms(0640));
    fabric_.save_weights(link, model_);
    EXPECT_TRUE(fs::is_symlink(link));
    EXPECT_EQ(fs::status(file).permissions(), fs::perms(0640));
    const auto loaded = make_mlp(2);
    fabric_.load_weights(file, loaded);
    EXPECT_TRUE(all_near(loaded->parameters(), model_->parameters(), 0));
  }
  EXPECT_THAT(names_in(folder_ / "store"), ElementsAre("model.pt", "model.safetensors"));
  fs::create_symlink("loop.pt", folder_ / "loop.pt");
  EXPECT_TRUE(throws<CheckpointError>([&] { fabric_.save_weights(folder_ / "loop.pt", model_); }, {"loop.pt"}));
}

TEST_F(CheckpointFiles, AManifestBeyondALimitIsRefusedByName) {
  save(path_, 1);
  std::string lists;
  for (int count = 0; count <= 1 << 21; ++count) lists += "[],";
  edit_manifest("\"models\":[", "\"models\":[" + lists);
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {path_ / "manifest.json", "more than 2097152 values"}));
  fs::resize_file(path_ / "manifest.json", (256 << 20) + 1);
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {path_ / "manifest.json", "the limit is 268435456"}));
}

TEST_F(CheckpointFiles, WeightsReplaceOnlyWeightsAndABufferMayBeInfiniteButNotNan) {
  write_bytes(folder_ / "train.bin", "tokens");
  EXPECT_TRUE(
      throws<CheckpointError>([&] { fabric_.save_weights(folder_ / "train.bin", model_); }, {"does not overwrite"}));
  write_bytes(folder_ / ".model.pt.heddle-partial-0123", "half");
  const auto mask = model_[0]->register_buffer("mask", torch::full({2}, -INFINITY));
  for (int again = 0; again < 2; ++again) fabric_.save_weights(folder_ / "model.pt", model_);
  save(path_, 1);
  mask.fill_(NAN);
  EXPECT_TRUE(throws<CheckpointError>([&] { save(path_, 2); }, {"0.mask"}));
  EXPECT_TRUE(
      throws<CheckpointError>([&] { fabric_.save_weights(folder_ / "model.pt", model_); }, {"0.mask", "not replaced"}));
  EXPECT_THAT(names_in(folder_), ElementsAre("checkpoint", "model.pt", "train.bin"));
}

TEST_F(CheckpointFiles, ANewerFormatIsRefusedWithItsVersionAndLeftAlone) {
  save(path_, 1);
  edit_manifest("\"version\":1", "\"version\":12");
  const auto files = names_in(path_);
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {"format version 12", "newer Heddle"}));
  EXPECT_TRUE(throws<CheckpointError>([&] { save(path_, 2); }, {"format version 12"}));
  EXPECT_TRUE(
      throws<CheckpointError>([&] { std::ignore = fabric_.newest_checkpoint(folder_); }, {"format version 12"}));
  EXPECT_EQ(names_in(path_), files);
}

TEST_F(CheckpointFiles, NoNameOrLinkLeadsOutOfTheFolderAndNoSizeIsTakenOnTrust) {
  save(path_, 1);
  const fs::path data = data_file_in(path_);
  fs::rename(data, folder_ / "outside");
  fs::create_symlink(folder_ / "outside", data);
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {"is a link"}));
  edit_manifest(data.filename(), "../outside");
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {"../outside", "not a file in its own folder"}));
  save(path_, 1);
  edit_manifest("\"position\":", "\"position\":99");
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {"past the end"}));
  write_bytes(path_ / "manifest.json", std::string(100000, '['));
  EXPECT_TRUE(throws<CheckpointError>([&] { load(path_); }, {"deeper than 32"}));
}

}  // namespace
}  // namespace heddle::testing
