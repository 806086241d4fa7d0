#include "common/data_source.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

#include "common/data_error.h"
#include "common/file_bytes.h"
#include "common/scratch_folder.h"
#include "common/subprocess.h"
#include "image_files.h"

namespace examples::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char* kSha256OfAbc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

// NOLINTBEGIN(concurrency-mt-unsafe): these tests start no threads
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    ::setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable(ScopedVariable&&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ScopedVariable& operator=(ScopedVariable&&) = delete;
  ~ScopedVariable() { before_ ? ::setenv(name_, before_->c_str(), 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};
// NOLINTEND(concurrency-mt-unsafe)

/// A local folder stands in for the data's home.
class Locate : public testing::Test {
 protected:
  Locate() { write_file(home() / "abc.txt", "abc"); }

  [[nodiscard]] fs::path home() const { return home_.path(); }
  [[nodiscard]] std::string url(const std::string& name) const { return "file://" + (home() / name).string(); }
  [[nodiscard]] DataSource source() const { return {.name = "letters", .files = {{url("abc.txt"), kSha256OfAbc}}}; }

 private:
  ScratchFolder home_;
  ScratchFolder cache_;
  ScopedVariable cache_variable_{"XDG_CACHE_HOME", cache_.path() / "a user's cache"};
};

TEST_F(Locate, DownloadsOnceIntoTheCache) {
  const auto folder = locate(source());
  EXPECT_EQ(folder, cache_folder() / "letters");
  EXPECT_THAT(read_bytes(folder / "abc.txt"), ElementsAre('a', 'b', 'c'));

  fs::remove(home() / "abc.txt");
  EXPECT_EQ(locate(source()), folder);
}

TEST_F(Locate, PrefersTheSystemsCopy) {
  auto installed = source();
  installed.system_folder = home();
  EXPECT_EQ(locate(installed), home());
  EXPECT_FALSE(fs::exists(cache_folder()));
}

TEST_F(Locate, UnpacksAnArchive) {
  const auto archive = home() / "letters.tar.gz";
  ASSERT_EQ(run_program({"tar", "-czf", archive, "-C", home(), "abc.txt"}).status, 0);
  const auto sha256 =
      run_program({"sh", "-c", R"(sha256sum "$0" || shasum -a 256 "$0")", archive}).output.substr(0, 64);

  const auto folder = locate({.name = "letters", .files = {{url("letters.tar.gz"), sha256}}});
  EXPECT_THAT(read_bytes(folder / "abc.txt"), ElementsAre('a', 'b', 'c'));
  EXPECT_FALSE(fs::exists(folder / "letters.tar.gz"));
}

TEST_F(Locate, NamesAFileWithTheWrongChecksumAndCachesNothing) {
  write_file(home() / "ab.txt", "ab");
  auto damaged = source();
  damaged.files.push_back({url("ab.txt"), kSha256OfAbc});
  EXPECT_THAT([&] { return locate(damaged); },
              ThrowsMessage<DataError>(AllOf(HasSubstr(url("ab.txt")), HasSubstr("SHA-256"))));
  EXPECT_TRUE(fs::is_empty(cache_folder()));
}

TEST_F(Locate, NamesAFileThatCannotBeFetched) {
  fs::remove(home() / "abc.txt");
  EXPECT_THAT(
      [&] { return locate(source()); },
      ThrowsMessage<DataError>(AllOf(HasSubstr(url("abc.txt")), HasSubstr("curl failed"), HasSubstr("--data"))));
}

TEST_F(Locate, NamesAMissingProgram) {
  const ScopedVariable path("PATH", home());
  EXPECT_THAT([&] { return locate(source()); }, ThrowsMessage<DataError>(HasSubstr("cannot run curl")));
}

TEST(CacheFolder, FallsBackToTheHomeFolder) {
  const ScopedVariable cache("XDG_CACHE_HOME", "");
  const ScopedVariable home("HOME", "/home/ada");
  EXPECT_EQ(cache_folder(), "/home/ada/.cache/heddle/datasets");
}

}  // namespace
}  // namespace examples::test
