#include "checkpoint/format/safetensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/format/foreign_tensor.h"
#include "checkpoint/format/json_fields.h"

namespace heddle::checkpoint {
namespace {

constexpr const char* kMetadata = "__metadata__";
/// Followed by a tensor's name, this key in the metadata says that it is written as pairs.
constexpr const char* kPairsKey = "heddle.complex128:";
constexpr std::size_t kAlignment = 64;
constexpr std::size_t kLongestTensorName = 65536;
constexpr std::size_t kLongestFileName = 255;

void require_short(const std::string& name, std::size_t most_bytes) {
  if (name.size() > most_bytes) malformed("it has a name of ", name.size(), " bytes, and the limit is ", most_bytes);
}

void require_room_for_tensor(const std::string& name, std::size_t count) {
  require_short(name, kLongestTensorName);
  if (count == kMostTensors) malformed("it names more than ", kMostTensors, " tensors, which is the limit");
}

StoredTensor tensor_in_header(const std::string& name, const Json& entry, ByteRange range, std::uint64_t file_bytes) {
  const auto& dtype_name = entry.at("dtype").get_ref<const std::string&>();
  const auto dtype = std::ranges::find(dtypes(), dtype_name, &Dtype::name);
  if (dtype == dtypes().end()) {
    return unreadable_tensor(concat("Heddle lacks its dtype, ", dtype_name.substr(0, 40), ". In Python, convert it"));
  }
  StoredTensor tensor = stored_whole(*dtype, shape_of(entry.at("shape")), range.start);
  if (range.size() != tensor.bytes()) {
    malformed("tensor \"", name, "\" has ", range.size(), " bytes, but its shape needs ", tensor.bytes());
  }
  require_within(name, tensor.parts[0], *dtype, file_bytes);
  return tensor;
}

/// Python's tools may copy the metadata to a file whose tensors they have changed, so those must still be pairs.
void join_pairs(StoredTensors& tensors, const Json& metadata) {
  for (auto& [name, tensor] : tensors) {
    const bool could_be_pairs =
        tensor.dtype == &dtype_named("F64") && !tensor.shape.empty() && tensor.shape.back() == 2;
    if (!could_be_pairs || !metadata.contains(kPairsKey + name)) continue;
    tensor.shape.pop_back();
    tensor = stored_whole(dtype_named("C128"), tensor.shape, tensor.parts[0].position);
  }
}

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
    const Json rest = parse_object(header, kMostHeaderBytes, [&](std::span<const std::string> path, const Json& entry) {
      if (path.size() != 1 || path[0] == kMetadata) return false;
      require_room_for_tensor(path[0], ranges.size());
      const Shape range = shape_of(entry.at("data_offsets"));
      if (range.size() != 2 || range[0] > range[1]) malformed("tensor \"", path[0], "\" has wrong data offsets");
      tensors[path[0]] = tensor_in_header(path[0], entry, {data_start + range[0], data_start + range[1]}, file_bytes);
      ranges.emplace_back(range[0], range[1]);
      return true;
    });
    if (rest.contains(kMetadata)) join_pairs(tensors, rest.at(kMetadata));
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

bool is_written_as_pairs(const Dtype& dtype) { return dtype.name == "C128"; }

std::string safetensors_prefix(std::span<const TensorHeading> tensors) {
  Json root = {{kMetadata, {{"format", "pt"}}}};  // transformers asks for this
  std::uint64_t end = 0;
  for (const TensorHeading& tensor : tensors) {
    if (root.contains(tensor.name)) throw CheckpointError(concat("Two tensors are both named \"", tensor.name, "\"."));
    const std::uint64_t start = std::exchange(end, end + (elements_of(tensor.shape) * tensor.dtype->bytes));
    root[tensor.name] = {{"dtype", tensor.dtype->name}, {"shape", tensor.shape}, {"data_offsets", {start, end}}};
    if (is_written_as_pairs(*tensor.dtype)) {
      root[tensor.name]["dtype"] = "F64";
      root[tensor.name]["shape"].push_back(2);
      root[kMetadata][kPairsKey + tensor.name] = "real, imaginary";
    }
  }
  std::string prefix = std::string(kLengthBytes, '\0') + root.dump();
  prefix.resize((prefix.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const std::uint64_t length = prefix.size() - kLengthBytes;
  std::memcpy(prefix.data(), &length, kLengthBytes);
  return prefix;
}

std::map<std::string, std::string> parse_shard_index(std::string_view text) {
  return reading_json([&] {
    std::map<std::string, std::string> files;
    const Json rest = parse_object(text, kMostHeaderBytes, [&](std::span<const std::string> path, const Json& file) {
      if (path.size() != 2 || path[0] != "weight_map") return false;
      require_room_for_tensor(path[1], files.size());
      const auto name = file.get<std::string>();
      require_short(name, kLongestFileName);
      require_plain_name(name);
      files[path[1]] = name;
      return true;
    });
    object_of(rest.at("weight_map"));
    return files;
  });
}

}  // namespace heddle::checkpoint
