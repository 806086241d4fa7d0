// One libFuzzer target for each parser, chosen by HEDDLE_FUZZ. A parser must throw a CheckpointError, or return
// tensors that lie within their data.

#include <cstdlib>
#include <map>
#include <string>

#include "checkpoint/format/manifest.h"
#include "checkpoint/format/pack.h"
#include "checkpoint/format/pt2/archive.h"
#include "checkpoint/format/pt2/input_rules.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/torch_archive.h"
#include "logging/csv_line.h"

namespace heddle::checkpoint {
namespace {

/// Worked out anew, in floating point, which cannot overflow.
void require_inside(const StoredPart& part, const Dtype& dtype, std::uint64_t end) {
  long double last = 0;
  for (std::size_t dim = 0; dim < part.shape.size(); ++dim) {
    if (part.shape[dim] == 0) return;
    last += static_cast<long double>(part.shape[dim] - 1) * static_cast<long double>(part.strides.at(dim));
  }
  if (last < 0 || part.position + ((last + 1) * dtype.bytes) > end) std::abort();
}

void require_inside(const StoredTensor& tensor, std::uint64_t end) {
  if (is_readable(tensor)) require_inside(tensor.parts.at(0), *tensor.dtype, end);
  if (tensor.foreign && tensor.foreign->storage.range.end > end) std::abort();
}

ByteSource source_of(std::string_view file) {
  return {file.size(), [file](std::uint64_t position, std::size_t bytes) {
            if (position > file.size() || bytes > file.size() - position) std::abort();
            return std::string(file.substr(position, bytes));
          }};
}

void fuzz_safetensors(std::string_view file) {
  const std::size_t length = header_length(file, file.size());
  for (const auto& [name, tensor] : parse_safetensors_header(file.substr(kLengthBytes, length), file.size())) {
    require_inside(tensor, file.size());
  }
}

void fuzz_shard_index(std::string_view text) {
  for (const auto& [tensor, file] : parse_shard_index(text)) {
    if (file.find('/') != std::string::npos || file == "..") std::abort();
  }
}

/// On its own, since a mutation inside an archive would break the pickle's CRC.
void fuzz_pickle(std::string_view bytes) {
  const Pickle pickle(source_of(bytes), {0, bytes.size()});
  const StateDicts dicts = find_state_dicts(pickle);
  const auto locate = [](const std::string&) { return Record{{64, 1024}}; };
  is_only_weights(dicts);
  for (const StateDict& dict : dicts.all) {
    for (const auto& [name, value] : dict.tensors) require_inside(tensor_of(name, value, locate), 1024);
  }
  choose_weights(dicts, "", locate);
}

/// The zip archive and the legacy format.
void fuzz_torch_archive(std::string_view file) {
  const ChosenWeights weights = TorchArchive(source_of(file)).weights("");
  for (const auto& [name, tensor] : weights.tensors) {
    require_inside(tensor, file.size());
    require_intact(source_of(file), tensor.foreign->storage);
  }
}

/// On its own, for the same reason.
void fuzz_pt2_program(std::string_view json) {
  const pt2::Program program = pt2::parse_program(json);
  const pt2::InputRules rules(program);
  for (const std::int64_t size : {0, 4, 9}) {
    std::vector<Shape> shapes;
    for (const pt2::ArgumentLeaf& leaf : rules.leaves())
      shapes.emplace_back(leaf.form ? leaf.form->sizes.size() : 0, size);
    std::ignore = rules.problem_with(shapes);
  }
}

void fuzz_pt2_formula(std::string_view text) {
  const std::vector<std::optional<std::int64_t>> values = {std::int64_t{1} << 40};
  std::ignore = pt2::Expression(text, [](const pt2::Variable&) { return 0; }).evaluate(values);
}

void fuzz_pt2_archive(std::string_view file) {
  for (const auto& weight : pt2::read_archive(source_of(file)).weights) {
    if (!weight) continue;
    const std::uint64_t start = weight->record.range.start + (weight->offset * weight->dtype->bytes);
    require_inside({0, start, {}, weight->shape, weight->strides}, *weight->dtype, weight->record.range.end);
    require_intact(source_of(file), weight->record);
  }
}

void fuzz_manifest(std::string_view text) {
  // A mutation breaks the checksum, so what is left is written again with a right one.
  try {
    parse_manifest(text);
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch)
  }
  const Manifest manifest = parse_manifest(manifest_text(parse_partial_manifest(text)));
  for (const auto& [key, tensor] : contents_for(manifest, 1).tensors) {
    for (const StoredPart& part : tensor.parts) require_inside(part, *tensor.dtype, manifest.files.at(part.file).bytes);
  }
}

void fuzz_pack(std::string_view pack) {
  const PackIndex index(pack);
  for (std::size_t number = index.size(); number-- > 0;) {  // backwards, so that each takes a search
    const PackRecord record = index.at(number);
    if (index.find(record.key) != number) std::abort();
    if (!record.is_tensor()) continue;
    const PackedTensor tensor = record.tensor();
    require_inside(stored_whole(*tensor.dtype, tensor.shape, 0).parts.at(0), *tensor.dtype, tensor.bytes.size());
  }
}

void fuzz_csv(std::string_view text) {
  std::vector<std::string_view> cells;
  while (const auto length = split_csv_line(text, 8, cells)) {
    if (cells.empty() || cells.size() > 9 || join(cells, ",").size() >= *length || *length > text.size()) std::abort();
    text.remove_prefix(*length);
  }
}

}  // namespace
}  // namespace heddle::checkpoint

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace heddle::checkpoint;  // NOLINT(google-build-using-namespace)
  static const auto kTarget = [] {
    const std::map<std::string, void (*)(std::string_view)> targets = {{"csv", fuzz_csv},
                                                                       {"manifest", fuzz_manifest},
                                                                       {"pack", fuzz_pack},
                                                                       {"pickle", fuzz_pickle},
                                                                       {"pt2_archive", fuzz_pt2_archive},
                                                                       {"pt2_formula", fuzz_pt2_formula},
                                                                       {"pt2_program", fuzz_pt2_program},
                                                                       {"safetensors", fuzz_safetensors},
                                                                       {"shard_index", fuzz_shard_index},
                                                                       {"torch_archive", fuzz_torch_archive}};
    const char* name = std::getenv("HEDDLE_FUZZ");
    return targets.at(name != nullptr ? name : "");
  }();
  try {
    kTarget({data, size});
  } catch (const heddle::CheckpointError&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
