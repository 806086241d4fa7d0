#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace heddle {

/// A number, or a tensor of one element on any device.
struct Metric {
  Metric(at::Tensor tensor) : value(std::move(tensor)) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Metric(Number number) : value(static_cast<double>(number)) {}

  std::variant<double, at::Tensor> value;
};

/// A setting of a run: a bool, an integer, a real number or text.
struct Hyperparam {
  Hyperparam(std::string text) : value(std::move(text)) {}
  Hyperparam(const char* text) : value(std::string(text)) {}
  Hyperparam(bool flag) : value(flag) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Hyperparam(Number number)
      : value(static_cast<std::conditional_t<std::is_integral_v<Number>, std::int64_t, double>>(number)) {}

  std::variant<bool, std::int64_t, double, std::string> value;
};

/// What `Fabric::log_image`, `log_histogram` or `log_text` has logged.
struct Media {
  struct Image {
    /// Contiguous bytes on the CPU, shaped `[H, W, C]`: grey, RGB or RGBA.
    at::Tensor pixels;
  };
  /// Of the finite values.
  struct Histogram {
    double min = 0;
    double max = 0;
    double sum = 0;
    double sum_of_squares = 0;
    /// For bins of one width, from `min` to `max`.
    std::vector<std::int64_t> counts = {};
  };

  std::variant<Image, Histogram, std::string> value;
};

/// Where `Fabric::log` sends its values. It is called on rank 0, from any thread but by one at a time, until the
/// `Fabric` and all that it set up are destroyed. It may be slow: of the loop's calls, only `save` and `load` wait for
/// it. What it throws comes out of a later `log`, or fails the process when that exits.
class Logger {
 public:
  virtual ~Logger() = default;

  /// Precedes the other calls. A run that resumes has the id of the one that saved.
  virtual void open(const std::string& /*run_id*/) {}
  /// The values of one `log` or `log_dict`.
  virtual void log_metrics(const std::map<std::string, double>& metrics, std::int64_t step) = 0;
  /// Returns whether it has taken the image, histogram or text. Heddle warns once of each kind that no logger takes.
  virtual bool log_media(const std::string& /*name*/, const Media& /*media*/, std::int64_t /*step*/) { return false; }
  /// All of them so far, whenever there are more.
  virtual void log_hyperparams(const std::map<std::string, Hyperparam>& /*values*/) {}
  /// Precedes the first values of these names after the start or a `load`. Any that the log has from `step` on are
  /// from a run that is being repeated.
  virtual void discard(const std::vector<std::string>& /*names*/, std::int64_t /*step*/) {}
  /// Follows new values within a second or so, and before a `save` and the exit.
  virtual void flush() {}
};

/// A log's folder is `root/name/version`, as in Fabric.
struct LoggerOptions {
  std::string name = "lightning_logs";
  /// Unset: the folder of the run whose checkpoint was loaded, or else the next `version_N`.
  std::string version = {};
};

/// Writes metrics.csv and hparams.yaml.
[[nodiscard]] std::shared_ptr<Logger> csv_logger(const std::filesystem::path& root, const LoggerOptions& options = {});
/// Writes an event file for TensorBoard, with images, histograms and text too, and hparams.yaml.
[[nodiscard]] std::shared_ptr<Logger> tensorboard_logger(const std::filesystem::path& root,
                                                         const LoggerOptions& options = {});

}  // namespace heddle
