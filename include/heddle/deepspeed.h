#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace heddle {

/// The values of a DeepSpeed file that are for the loop to act on. Those that are absent or "auto" are empty.
struct DeepSpeedConfig {
  struct Component {
    /// As in the file: "AdamW", "WarmupLR".
    std::string type;
    /// Numbers and switches by name. A list's entries are "betas.0" and "betas.1".
    std::map<std::string, double> params;
  };

  /// `train_batch_size`, which is the product of the next two and the number of data ranks. If the file gives two of
  /// the three, the third is worked out. This or the next, with no other, means no accumulation.
  std::optional<std::int64_t> global_batch_size;
  /// `train_micro_batch_size_per_gpu`
  std::optional<std::int64_t> batch_size;
  /// `gradient_accumulation_steps`
  std::optional<std::int64_t> accumulation_steps;
  std::optional<Component> optimizer;
  std::optional<Component> scheduler;
};

}  // namespace heddle
