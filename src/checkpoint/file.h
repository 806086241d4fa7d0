#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "checkpoint/format/contents.h"

namespace heddle::checkpoint {

namespace fs = std::filesystem;

/// A file is there, but this process may not read it. It may well be intact.
class Inaccessible : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// An open file or folder. Every failure is a `CheckpointError` that names it. Reading is safe from several threads.
class File {
 public:
  enum class Links : std::uint8_t { kFollow, kRefuse };

  /// Takes a regular file only. A missing one is `Damaged`.
  static File open(const fs::path& path, Links links);
  /// Fails if the file exists.
  static File create(const fs::path& path);
  static File open_folder(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const;
  void read(std::uint64_t position, void* into, std::size_t bytes) const;
  [[nodiscard]] std::string read(std::uint64_t position, std::size_t bytes) const;
  [[nodiscard]] std::string read_all(std::size_t most_bytes) const;

  /// Takes the mode of the file at `path`, if there is one, and its owner and group as far as that is allowed.
  void take_permissions_of(const fs::path& path) const;
  void append(std::string_view bytes);
  void flush_to_disk() const;
  /// Holds until the file is closed. False if another process has it; true where the filesystem has no locks.
  [[nodiscard]] bool try_lock();

 private:
  File(fs::path path, int flags, const char* action);

  fs::path path_;
  int descriptor_;
  bool locked_ = false;
  std::uint64_t written_ = 0;
  std::uint64_t written_back_ = 0;
};

/// Renames, and flushes the folder so that the new name survives a crash.
void rename_durably(const fs::path& from, const fs::path& to);
void create_folders_durably(const fs::path& path);

/// Runs `parse`, and puts `path` in front of its error message.
template <class Parse>
auto naming(const fs::path& path, const Parse& parse) {
  const auto text = [&](const std::exception& error) {
    return concat("Cannot read ", path.string(), ": ", error.what(), ".");
  };
  try {
    return parse();
  } catch (const Damaged& error) {
    throw Damaged(text(error));
  } catch (const CheckpointError& error) {
    throw CheckpointError(text(error));
  }
}

}  // namespace heddle::checkpoint
