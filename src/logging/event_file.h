#pragma once

#include <heddle/logger.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// TensorBoard's event files: a run of checksummed records, each an `Event` message.
namespace heddle::events {

/// `bytes`, with `\xNN` for each that is not part of valid UTF-8. TensorBoard reads no other names or text.
std::string as_utf8(std::string_view bytes);

/// The first of a file.
std::string version_record();
std::string scalar_record(const std::string& tag, double value, std::int64_t step);
std::string media_record(const std::string& tag, const Media& media, std::int64_t step);
std::string hyperparams_record(const std::map<std::string, Hyperparam>& values);

struct Record {
  std::string_view bytes;
  /// Empty unless it has a summary.
  std::string_view tag;
  std::int64_t step;
};

/// How many bytes it takes to read on, which `file` need not have. Empty if the first record's length is damaged.
std::optional<std::uint64_t> bytes_of_first_record(std::string_view file);

/// Up to the first that is cut short or damaged, where TensorBoard stops too.
std::vector<Record> records_in(std::string_view file);

inline constexpr std::string_view kHyperparamsTag = "_hparams_/session_start_info";

}  // namespace heddle::events
