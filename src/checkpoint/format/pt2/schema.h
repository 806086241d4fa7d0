#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

/// What PyTorch's `torch/_export/serde/schema.py` and its archives call things.
namespace heddle::checkpoint::pt2 {

/// A new minor version only adds to the schema.
inline constexpr std::int64_t kSchemaMajor = 8;
inline constexpr std::int64_t kNewestSchemaMinor = 20;
/// PyTorch 2.11's, which has all that Heddle writes.
inline constexpr std::int64_t kWrittenSchemaMinor = 17;

inline constexpr const char* kProgramRecord = "models/model.json";
inline constexpr const char* kWeightsFolder = "data/weights/";
inline constexpr const char* kWeightsRecord = "data/weights/model_weights_config.json";
inline constexpr const char* kConstantsFolder = "data/constants/";
inline constexpr const char* kConstantsRecord = "data/constants/model_constants_config.json";

/// By their names in safetensors.
inline constexpr auto kDtypeNumbers = std::to_array<std::pair<std::string_view, std::int64_t>>({
    {"U8", 1},
    {"I8", 2},
    {"I16", 3},
    {"I32", 4},
    {"I64", 5},
    {"F16", 6},
    {"F32", 7},
    {"F64", 8},
    {"C64", 10},
    {"C128", 11},
    {"BOOL", 12},
    {"BF16", 13},
    {"U16", 28},
    {"F8_E4M3", 29},
    {"F8_E5M2", 30},
    {"U32", 34},
    {"U64", 35},
});

inline constexpr std::int64_t kStridedLayout = 7;
enum class MemoryFormat : std::uint8_t { kContiguous = 1, kChannelsLast, kChannelsLast3d, kPreserve };

}  // namespace heddle::checkpoint::pt2
