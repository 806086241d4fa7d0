#include "common/data_source.h"

#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <system_error>

#include "common/data_error.h"
#include "common/scratch_folder.h"
#include "common/subprocess.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWayOut = "Get the data set another way and pass its folder with --data.";

/// Runs one stage of fetching `file` and returns what it printed.
std::string run_stage(const RemoteFile& file, const std::vector<std::string>& command) {
  ProgramResult result;
  try {
    result = run_program(command);
  } catch (const std::system_error& error) {
    throw DataError(file.url, std::string(error.what()) + ". " + kWayOut);
  }
  if (result.status != 0) {
    throw DataError(file.url, command[0] + " failed with status " + std::to_string(result.status) + ". " + kWayOut);
  }
  return result.output;
}

void fetch(const RemoteFile& file, const fs::path& folder) {
  const fs::path target = folder / fs::path(file.url).filename();
  std::cerr << "Downloading " << file.url << '\n';
  // The speed limit turns a stalled transfer into an error.
  run_stage(file, {"curl", "--fail", "--location", "--progress-bar", "--connect-timeout", "20", "--speed-limit", "1",
                   "--speed-time", "60", "--output", target, file.url});

#ifdef __APPLE__
  const std::string line = run_stage(file, {"shasum", "-a", "256", target});
#else
  const std::string line = run_stage(file, {"sha256sum", "--binary", target});
#endif
  const std::size_t start = line.starts_with('\\') ? 1 : 0;  // it marks a path that had to be escaped
  const std::string sha256 = line.substr(start, line.find(' ') - start);
  if (sha256 != file.sha256) {
    throw DataError(file.url, "the download has SHA-256 " + sha256 + ", not " + file.sha256 + ". " + kWayOut);
  }

  if (file.url.ends_with(".tar.gz")) {
    run_stage(file, {"tar", "-xzf", target, "-C", folder});
    fs::remove(target);
  }
}

fs::path path_from_environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no other thread sets variables
  return value != nullptr ? fs::path(value) : fs::path();
}

}  // namespace

DataSource fashion_mnist_source() {
  // The authors' host has no TLS; the checksums vouch for the bytes. Debian recompresses, so its files differ.
  const std::string home = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/";
  std::vector<RemoteFile> files{
      {home + "train-images-idx3-ubyte.gz", "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"},
      {home + "train-labels-idx1-ubyte.gz", "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"},
      {home + "t10k-images-idx3-ubyte.gz", "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"},
      {home + "t10k-labels-idx1-ubyte.gz", "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"},
  };
  return {.name = "fashion-mnist", .files = std::move(files), .system_folder = "/usr/share/datasets/fashion-mnist"};
}

DataSource cifar10_source() {
  return {.name = "cifar10",
          .files = {{"https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
                     "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"}}};
}

fs::path cache_folder() {
  if (const auto cache = path_from_environment("XDG_CACHE_HOME"); cache.is_absolute()) {
    return cache / "heddle" / "datasets";
  }
  if (const auto home = path_from_environment("HOME"); home.is_absolute()) {
    return home / ".cache" / "heddle" / "datasets";
  }
  throw std::runtime_error(std::string("Neither XDG_CACHE_HOME nor HOME names a place to download to. ") + kWayOut);
}

fs::path locate(const DataSource& source) {
  if (fs::is_directory(source.system_folder)) {
    return source.system_folder;
  }
  fs::path cached = cache_folder() / source.name;
  if (fs::is_directory(cached) && !fs::is_empty(cached)) {
    return cached;
  }

  fs::create_directories(cached.parent_path());
  const ScratchFolder scratch(cached.parent_path());
  const fs::path staged = scratch.path() / source.name;
  fs::create_directory(staged);
  for (const auto& file : source.files) {
    fetch(file, staged);
  }
  std::error_code error;
  fs::rename(staged, cached, error);
  if (error && !fs::is_directory(cached)) {  // If it is there now, another process got the same files first.
    throw DataError(cached, "cannot be created: " + error.message());
  }
  return cached;
}

}  // namespace examples
