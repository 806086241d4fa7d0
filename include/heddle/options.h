#pragma once

#include <heddle/detail/choice.h>
#include <heddle/error.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace heddle {
namespace detail {

struct AcceleratorNames {
  static constexpr auto kSpellings =
      std::to_array<Spelling>({{"auto"}, {"cpu"}, {"cuda"}, {"gpu"}, {"mps"}, {"xpu"}, {"tpu"}, {"privateuseone"}});
  static std::string_view parse(std::string_view text);
};

struct StrategyNames {
  static constexpr auto kSpellings = std::to_array<Spelling>({
      {"auto"},
      {"ddp"},
      {"zero1"},
      {"zero2"},
      {"zero3", "fsdp"},
      {"fsdp"},
      {"zero1_offload"},
      {"zero2_offload"},
      {"zero3_offload", "fsdp_cpu_offload"},
      {"fsdp_cpu_offload"},
      {"deepspeed"},
      {"deepspeed_stage_1", "zero1"},
      {"deepspeed_stage_2", "zero2"},
      {"deepspeed_stage_3", "fsdp"},
      {"deepspeed_stage_1_offload", "zero1_offload"},
      {"deepspeed_stage_2_offload", "zero2_offload"},
      {"deepspeed_stage_3_offload", "fsdp_cpu_offload"},
      {"ddp_find_unused_parameters_true", "ddp"},
  });
  static std::string_view parse(std::string_view text);
};

struct PrecisionNames {
  static constexpr auto kSpellings = std::to_array<Spelling>({
      {"64-true"},
      {"32-true"},
      {"16-mixed"},
      {"bf16-mixed"},
      {"16-true"},
      {"bf16-true"},
      {"64", "64-true"},
      {"32", "32-true"},
  });
  static std::string_view parse(std::string_view text);
};

struct NonFiniteLossNames {
  static constexpr auto kSpellings = std::to_array<Spelling>({{"stop"}, {"skip"}, {"ignore"}});
  static std::string_view parse(std::string_view text);
};

struct GradientCompressionNames {
  static constexpr auto kSpellings = std::to_array<Spelling>({{"none"}, {"bf16"}, {"fp16"}});
  static std::string_view parse(std::string_view text);
};

}  // namespace detail

// Each of these five is made from a literal, which the compiler checks, or from a string, which throws a `UsageError`
// if it is unknown. It has `name()` for its canonical spelling, `==` with any spelling, and `<<`.

/// The kind of device. A PrivateUse1 backend's own name is known only at run time: pass it as a `std::string`.
using Accelerator = detail::Choice<detail::AcceleratorNames>;

/// What the ranks replicate and what they shard.
using Strategy = detail::Choice<detail::StrategyNames>;

/// The dtype of the weights (`*-true`), or of autocast over fp32 weights (`*-mixed`).
using Precision = detail::Choice<detail::PrecisionNames>;

/// What an infinite or NaN loss does: `backward` throws, each optimizer skips its next step, or nothing.
using NonFiniteLoss = detail::Choice<detail::NonFiniteLossNames>;

/// The dtype in which gradients cross the network.
using GradientCompression = detail::Choice<detail::GradientCompressionNames>;

/// The devices to use on each node, one rank on each: a count, "auto" (or -1), or ids such as "0,2" and "1,".
class Devices {
 public:
  /// Throws a `UsageError` unless `count` is positive or -1.
  Devices(int count);

  template <std::size_t N>
  consteval Devices(const char (&literal)[N]) {  // NOLINT(*-avoid-c-arrays)
    if (!read(literal)) detail::this_is_not_a_valid_value_of_the_option();
  }

  template <detail::RuntimeText Text>
  Devices(Text&& text) {  // NOLINT(bugprone-forwarding-reference-overload)
    parse(text);
  }

  /// Empty for "auto".
  [[nodiscard]] constexpr std::optional<int> count() const {
    return count_ > 0 ? std::optional<int>(count_) : std::nullopt;
  }

  /// Empty unless ids were listed.
  [[nodiscard]] constexpr std::span<const std::uint8_t> ids() const {
    return {ids_.data(), listed_ ? static_cast<std::size_t>(count_) : 0};
  }

  friend constexpr bool operator==(const Devices&, const Devices&) = default;
  friend std::ostream& operator<<(std::ostream& stream, const Devices& devices);

 private:
  static constexpr int kMaxIds = 128;  // c10::DeviceIndex has 8 bits

  void parse(std::string_view text);

  static constexpr std::optional<int> read_number(std::string_view text) {
    while (text.starts_with(' ')) text.remove_prefix(1);
    while (text.ends_with(' ')) text.remove_suffix(1);
    if (text.empty() || text.size() > 6) return std::nullopt;
    int number = 0;
    for (const char digit : text) {
      if (digit < '0' || digit > '9') return std::nullopt;
      number = (10 * number) + (digit - '0');
    }
    return number;
  }

  constexpr bool read(std::string_view text) {
    if (text == "auto" || text == "-1") return true;
    listed_ = text.find(',') != std::string_view::npos;
    if (!listed_) {
      count_ = read_number(text).value_or(0);
      return count_ > 0;
    }
    while (!text.empty()) {
      const std::size_t comma = text.find(',');
      const std::optional<int> id = read_number(text.substr(0, comma));
      if (!id || *id >= kMaxIds) return false;
      for (const int earlier : ids()) {
        if (earlier == *id) return false;
      }
      ids_[count_++] = static_cast<std::uint8_t>(*id);
      text.remove_prefix(comma == std::string_view::npos ? text.size() : comma + 1);
    }
    return true;
  }

  int count_ = 0;
  bool listed_ = false;
  std::array<std::uint8_t, kMaxIds> ids_ = {};
};

/// The arguments of `launch`. A variable named `HEDDLE_` and the field in capitals overrides each.
/// Append-only: designated initializers make the order of the fields part of the API.
struct Options {
  Accelerator accelerator = "auto";
  Devices devices = "auto";
  Strategy strategy = "auto";
  Precision precision = "32-true";
  /// Unset: ask the cluster.
  std::optional<int> num_nodes = {};
  /// How many ranks divide each layer of `heddle::nn` among them. They all take the same batch.
  int tensor_parallel = 1;
  /// How long a rank waits for the others.
  std::chrono::seconds timeout = std::chrono::minutes(30);
  /// Allows the speed-ups that reach beyond Heddle's own objects, such as setting the thread count.
  bool tune = true;
  /// Hybrid sharding: groups of this many data ranks each shard one copy of the state. Unset: all of them do.
  std::optional<int> shard_size = {};
  /// A DeepSpeed JSON file, which configures the strategy.
  std::filesystem::path deepspeed_config = {};
  /// How long a rank may be stopped or cut off before the job fails, or be late before a warning. 0: no limit.
  std::chrono::seconds watchdog = std::chrono::seconds(20);
  /// Does not apply under 16-mixed, whose loss scaling skips such steps.
  NonFiniteLoss non_finite_loss = "stop";
  /// Which of `num_nodes` this is, where the program is started once on each and no launcher says.
  std::optional<int> node_rank = {};
  /// Where rank 0 meets the other hosts. Unset: `MASTER_ADDR` and `MASTER_PORT`, or what the launcher implies.
  std::string main_address = {};
  std::optional<int> main_port = {};
  /// Ranks with another id are turned away. Unset: the launcher's.
  std::string job_id = {};
  /// The interface for collectives between hosts, such as "ib0". Unset: the one that leads to `main_address`.
  std::string network_interface = {};
  GradientCompression gradient_compression = "none";
  /// In training, every BatchNorm takes its statistics over all ranks' batches. `forward` is then collective.
  bool sync_batch_norm = false;
  /// Above 1, consecutive ranks share an accelerator, and their tensors travel through host memory.
  int ranks_per_device = 1;
  /// Lets CUDA's fp32 products and convolutions round their inputs to 10 bits. Unset: LibTorch's setting stays.
  std::optional<bool> tf32 = {};
  /// Has cuDNN time its algorithms for each new shape. Unset: LibTorch's setting stays.
  std::optional<bool> cudnn_benchmark = {};
};

}  // namespace heddle
