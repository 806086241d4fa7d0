#pragma once

#include <heddle/logger.h>

#include <filesystem>
#include <memory>
#include <string>

namespace heddle {

/// A logger that writes to its run's folder, which a file there marks with the run's id.
class FolderLogger : public Logger {
 public:
  FolderLogger(const std::filesystem::path& root, const LoggerOptions& options);

  /// Fails early where the log could not be written.
  void create_root() const;

  /// Finds or makes the folder.
  void open(const std::string& run_id) override;
  void log_hyperparams(const std::map<std::string, Hyperparam>& values) override;

 protected:
  /// Takes up what an earlier process of this run wrote, if anything.
  virtual void take_up() = 0;
  /// Throws unless it is open.
  [[nodiscard]] const std::filesystem::path& folder() const;
  /// Adds to hparams.yaml, and returns all that it then has.
  std::map<std::string, Hyperparam> add_hyperparams(const std::map<std::string, Hyperparam>& values);

 private:
  /// Locks the one that it returns.
  [[nodiscard]] std::filesystem::path claim_folder(const std::string& run_id);

  std::filesystem::path parent_;
  std::string version_;
  std::filesystem::path folder_;
  std::shared_ptr<void> lock_;
};

inline constexpr std::string_view kCsvFile = "metrics.csv";
inline constexpr std::string_view kEventFilePrefix = "events.out.tfevents.";

}  // namespace heddle
