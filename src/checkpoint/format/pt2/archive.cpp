#include "checkpoint/format/pt2/archive.h"

#include <algorithm>
#include <set>

#include "checkpoint/format/json_fields.h"
#include "checkpoint/format/zip_directory.h"

namespace heddle::checkpoint::pt2 {
namespace {

/// For a tensor that repeats its values, as after `expand`.
constexpr std::uint64_t kMostExpandedBytes = std::uint64_t{256} << 20;

std::string read_text(const ByteSource& source, const ZipDirectory& zip, const char* name, std::size_t most_bytes) {
  const Record record = zip.locate(name);
  if (record.range.size() > most_bytes)
    malformed("its ", name, " has ", record.range.size(), " bytes, and the limit is ", most_bytes);
  require_intact(source, record);
  return source.read(record.range.start, record.range.size());
}

void require_exported_program(const ZipDirectory& zip) {
  const auto refuse = [](const char* what) { throw CheckpointError(what); };
  if (zip.contains("constants.pkl")) refuse("it is TorchScript, which heddle::nn::ScriptModule reads");
  if (zip.contains("data.pkl")) refuse("it is a file of torch.save, which fabric.load_weights reads");
  if (zip.contains("serialized_exported_program.json") || zip.contains("data/weights/model.pt"))
    refuse("an older PyTorch wrote it. Export the model with 2.11 or later");
  if (!zip.contains("archive_format")) refuse("it is a zip archive, but not one of torch.export.save");
  if (!zip.contains(kProgramRecord)) {
    refuse(
        "it has no exported program called \"model\". A package of AOTInductor holds only compiled code; "
        "write the program with torch.export.save");
  }
}

Shape fixed_sizes_in(const Json& sizes) {
  Shape shape;
  for (const Json& size : array_of(sizes)) shape.push_back(count_of(size.at("as_int")));
  return shape;
}

Weight weight_of(const std::string& name, const Json& entry, const std::string& folder, const ZipDirectory& zip) {
  if (entry.at("use_pickle") != false) {
    throw CheckpointError(concat("\"", name, "\" is pickled, as a tensor subclass is, and Heddle runs no pickle. ",
                                 "Export the model with plain tensors"));
  }
  const Json& meta = entry.at("tensor_meta");
  if (meta.at("layout") != kStridedLayout) throw CheckpointError(concat("\"", name, "\" is sparse"));
  Weight weight{.record = zip.locate(folder + entry.at("path_name").get<std::string>()),
                .dtype = &dtype_numbered(count_of(meta.at("dtype"))),
                .shape = fixed_sizes_in(meta.at("sizes")),
                .strides = fixed_sizes_in(meta.at("strides")),
                .offset = count_of(meta.at("storage_offset").at("as_int")),
                .requires_grad = meta.at("requires_grad") == true,
                .was_on_cpu = meta.at("device").at("type") == "cpu"};
  const std::uint64_t bytes = elements_of(weight.shape) * weight.dtype->bytes;
  const std::uint64_t room = weight.record.range.size();
  if (bytes == 0)
    return {{}, weight.dtype,         weight.shape,     contiguous_strides(weight.shape),
            0,  weight.requires_grad, weight.was_on_cpu};
  if (room == 0) throw CheckpointError(concat("\"", name, "\" has no values, as after an export on the meta device"));
  const std::uint64_t start = std::min<std::uint64_t>(weight.offset, room) * weight.dtype->bytes;
  require_within(name, {0, start, {}, weight.shape, weight.strides}, *weight.dtype, room);
  if (bytes > std::max(room, kMostExpandedBytes))
    malformed("\"", name, "\" repeats its values to ", bytes, " bytes, and the limit is ", kMostExpandedBytes);
  return weight;
}

/// Reads one of the two tables of tensors, for the inputs that it belongs to.
void read_weights(const ByteSource& source, const ZipDirectory& zip, bool constants, Archive& archive) {
  std::multimap<std::string, std::size_t> wanted;
  for (std::size_t i = 0; i < archive.program.inputs.size(); ++i) {
    const auto& [role, name] = archive.program.inputs[i];
    if (role != Input::Role::kArgument && (role == Input::Role::kConstant) == constants) wanted.emplace(name, i);
  }
  const auto take = [&](std::span<const std::string> path, const Json& entry) {
    if (path.size() != 2) return false;
    for (auto input = wanted.find(path[1]); input != wanted.end(); input = wanted.find(path[1])) {
      archive.weights[input->second] = weight_of(path[1], entry, constants ? kConstantsFolder : kWeightsFolder, zip);
      wanted.erase(input);
    }
    return true;
  };
  const std::string text = read_text(source, zip, constants ? kConstantsRecord : kWeightsRecord, kMostHeaderBytes);
  reading_json([&] { parse_object(text, kMostHeaderBytes, take); });
  if (!wanted.empty()) malformed("it lacks the tensor \"", wanted.begin()->first, "\"");
}

/// Records that overlap would take more memory than the file has bytes.
void require_separate_records(const Archive& archive) {
  std::set<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (const auto& weight : archive.weights) {
    if (weight) ranges.emplace(weight->record.range.start, weight->record.range.end);
  }
  const auto overlap = [](const auto& first, const auto& next) { return next.first < first.second; };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end()) malformed("its records overlap, so it is damaged");
}

}  // namespace

bool is_archive(const ByteSource& source) try {
  return ZipDirectory(source).contains("archive_format");
} catch (const Damaged&) {
  return false;
}

Archive read_archive(const ByteSource& source) {
  const ZipDirectory zip(source);
  require_exported_program(zip);
  if (zip.contains("byteorder") && read_text(source, zip, "byteorder", 32) != "little")
    throw CheckpointError("it is big-endian");
  if (zip.contains("archive_version")) {
    const std::string version = read_text(source, zip, "archive_version", 32);
    if (version != "0") throw CheckpointError(concat("its archive is version ", version, ", and this Heddle knows 0"));
  }
  Archive archive{parse_program(read_text(source, zip, kProgramRecord, kMostProgramBytes)), {}};
  archive.weights.resize(archive.program.inputs.size());
  read_weights(source, zip, /*constants=*/false, archive);
  read_weights(source, zip, /*constants=*/true, archive);
  require_separate_records(archive);
  return archive;
}

}  // namespace heddle::checkpoint::pt2
