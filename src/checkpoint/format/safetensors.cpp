#include "checkpoint/format/safetensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/format/json_fields.h"

namespace heddle::checkpoint {
namespace {

constexpr const char* kMetadata = "__metadata__";
constexpr std::size_t kAlignment = 64;

}  // namespace

std::size_t header_length(std::string_view start, std::uint64_t file_bytes) {
  if (start.size() < kLengthBytes) malformed("it is too short to be a safetensors file");
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMostHeaderBytes) malformed("its header claims ", length, " bytes, and the limit is ", kMostHeaderBytes);
  if (length + kLengthBytes > file_bytes) malformed("it is cut short within its header");
  return length;
}

StoredTensors parse_safetensors_header(std::string_view header, std::uint64_t file_bytes) {
  const std::uint64_t data_start = kLengthBytes + header.size();
  StoredTensors tensors;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  reading_json([&] {
    const Json root = parse_object(header);
    for (const auto& [name, entry] : object_of(root)) {
      if (name == kMetadata) continue;
      const Shape range = shape_of(entry.at("data_offsets"));
      if (range.size() != 2) malformed("tensor \"", name, "\" does not have two data offsets");
      const Dtype& dtype = dtype_named(entry.at("dtype").get<std::string>());
      const StoredTensor& tensor = tensors[name] =
          stored_whole(dtype, shape_of(entry.at("shape")), data_start + range[0]);
      if (std::cmp_not_equal(range[1] - range[0], tensor.bytes())) {
        malformed("tensor \"", name, "\" has ", range[1] - range[0], " bytes, but its shape needs ", tensor.bytes());
      }
      require_within(name, tensor.parts[0], dtype, file_bytes);
      ranges.emplace_back(range[0], range[1]);
    }
  });
  std::ranges::sort(ranges);
  std::uint64_t end = 0;
  for (const auto& range : ranges) {
    if (range.first != std::exchange(end, range.second)) malformed("its tensors overlap, or leave a gap");
  }
  if (data_start + end != file_bytes)
    malformed("it has ", file_bytes, " bytes, but its tensors end at ", data_start + end);
  return tensors;
}

std::string safetensors_prefix(std::span<const TensorHeading> tensors) {
  Json root = {{kMetadata, {{"format", "pt"}}}};  // transformers asks for this
  std::uint64_t end = 0;
  for (const TensorHeading& tensor : tensors) {
    if (root.contains(tensor.name)) throw CheckpointError(concat("Two tensors are both named \"", tensor.name, "\"."));
    const std::uint64_t start = std::exchange(end, end + (elements_of(tensor.shape) * tensor.dtype->bytes));
    root[tensor.name] = {{"dtype", tensor.dtype->name}, {"shape", tensor.shape}, {"data_offsets", {start, end}}};
  }
  std::string prefix = std::string(kLengthBytes, '\0') + root.dump();
  prefix.resize((prefix.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const std::uint64_t length = prefix.size() - kLengthBytes;
  std::memcpy(prefix.data(), &length, kLengthBytes);
  return prefix;
}

std::map<std::string, std::string> parse_shard_index(std::string_view text) {
  return reading_json([&] {
    const Json root = parse_object(text);
    std::map<std::string, std::string> files;
    for (const auto& [name, file] : object_of(root.at("weight_map"))) {
      require_plain_name(files[name] = file.get<std::string>());
    }
    return files;
  });
}

}  // namespace heddle::checkpoint
