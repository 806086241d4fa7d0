#include "checkpoint/weights_reader.h"

#include <algorithm>
#include <new>

#include "base/lower_case.h"
#include "checkpoint/folder.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/torch_archive.h"
#include "checkpoint/verify.h"
#include "checkpoint/weights_folder.h"

namespace heddle::checkpoint {
namespace {

/// Among models that are known only by name. Sets `choice` if it had to choose.
std::string choose_entry(const std::set<std::string>& models, const std::string& wanted, std::string& choice) {
  if (models.empty()) throw CheckpointError("it holds no model");
  std::vector<std::string> entries(models.begin(), models.end());
  if (!wanted.empty()) {
    if (!models.contains(wanted)) ask_for_entry(concat("it has no model \"", wanted, '"'), entries);
    return wanted;
  }
  if (entries.size() == 1) return entries.front();
  for (const char* name : {"model", "state_dict"}) {
    if (std::erase(entries, name) == 0) continue;
    choice = choice_among(name, entries);
    return name;
  }
  ask_for_entry("it holds several models", entries);
}

enum class WeightsFormat : std::uint8_t { kSafetensors, kTorch };

/// By its first bytes, not its name.
WeightsFormat format_of(const File& file) {
  constexpr std::size_t kTarMagicPosition = 257;
  const std::string start = file.read(0, std::min<std::uint64_t>(file.size(), 512));
  if (start.size() > kLengthBytes && start[kLengthBytes] == '{') return WeightsFormat::kSafetensors;
  if (TorchArchive::starts(start)) return WeightsFormat::kTorch;
  if (start.starts_with("version https://")) {
    throw CheckpointError("it is a Git LFS pointer, not the weights. Run git lfs pull");
  }
  if (start.find("ustar", kTarMagicPosition) == kTarMagicPosition) {
    throw CheckpointError(
        "it is a tar archive. Unpack it; or, if the first versions of torch.save wrote it, load it in Python and save "
        "it again");
  }
  malformed("it is neither a safetensors file nor one of torch.save");
}

StoredTensors safetensors_in(const File& file) {
  const std::size_t length = header_length(file.read(0, kLengthBytes), file.size());
  return parse_safetensors_header(file.read(kLengthBytes, length), file.size());
}

/// Opens the file for `parse`, and names it in every error.
template <class Parse>
auto parsing(const fs::path& path, const Parse& parse) {
  const File file = File::open(path, File::Links::kFollow);
  return naming(path, [&] {
    try {
      return parse(file);
    } catch (const std::bad_alloc&) {
      throw CheckpointError("its list of tensors needs more memory than this process may have");
    }
  });
}

ChosenWeights weights_in(const fs::path& path, const std::string& entry) {
  return parsing(path, [&](const File& file) -> ChosenWeights {
    if (format_of(file) == WeightsFormat::kTorch) return TorchArchive(byte_source_of(file)).weights(entry);
    if (!entry.empty() && entry != ".") ask_for_entry(concat("it has no model \"", entry, '"'), {"."});
    return {.tensors = safetensors_in(file)};
  });
}

OpenedWeights open_shards(const fs::path& index_path, const std::string& entry) {
  std::map<std::string, std::vector<std::string>> by_file;
  {
    const std::string text = File::open(index_path, File::Links::kFollow).read_all(kMostHeaderBytes);
    for (const auto& [tensor, file] : naming(index_path, [&] { return parse_shard_index(text); })) {
      by_file[file].push_back(tensor);
    }
  }
  Contents contents;
  std::vector<fs::path> paths;
  std::string choice;
  for (const auto& [name, keys] : by_file) {
    const fs::path& path = paths.emplace_back(child_in_any_case(index_path.parent_path(), name));
    // Hugging Face's cache has links for all files, to one folder of blobs.
    if (fs::is_symlink(path) && fs::weakly_canonical(path).parent_path() != fs::canonical(index_path).parent_path()) {
      throw CheckpointError(
          concat("Cannot read ", path.string(), ": it is a link that leads out of its index's folder."));
    }
    ChosenWeights shard = weights_in(path, entry);
    if (choice.empty()) choice = shard.choice;
    for (const std::string& key : keys) {
      auto tensor = shard.tensors.extract(key);
      if (!tensor) malformed("Cannot read ", path.string(), ": it lacks \"", key, "\", which its index puts there.");
      for (StoredPart& part : tensor.mapped().parts) part.file = paths.size() - 1;
      contents.tensors.insert(std::move(tensor));
    }
  }
  return {{std::move(contents), std::move(paths), File::Links::kFollow}, choice};
}

OpenedWeights open_component(const fs::path& pipeline, const std::set<std::string>& names, const std::string& entry) {
  std::string choice;
  const std::string name = naming(pipeline, [&] { return choose_entry(names, entry, choice); });
  OpenedWeights weights = open_weights_file(weights_in_folder(pipeline / name), "");
  if (!choice.empty()) weights.choice = choice;
  return weights;
}

}  // namespace

bool is_checkpoint(const fs::path& path) {
  return fs::is_directory(path) && fs::exists(fs::symlink_status(path / kManifestName)) && holds_checkpoint(path);
}

bool holds_only_weights(const fs::path& path) {
  return parsing(path, [](const File& file) {
    return format_of(file) == WeightsFormat::kTorch ? TorchArchive(byte_source_of(file)).holds_only_weights()
                                                    : !safetensors_in(file).empty();
  });
}

OpenedWeights open_weights_file(const fs::path& path, const std::string& entry) {
  if (fs::is_directory(path)) {
    const std::set<std::string> components = components_of_pipeline(path);
    if (!components.empty()) return open_component(path, components, entry);
    return open_weights_file(weights_in_folder(path), entry);
  }
  const std::string extension = in_lower_case(path.extension());
  if (extension == ".json") return open_shards(path, entry);
  if (extension == ".distcp") refuse_distributed_checkpoint(fs::absolute(path).parent_path());
  ChosenWeights weights = weights_in(path, entry);
  return {{{.tensors = std::move(weights.tensors)}, {path}, File::Links::kFollow}, weights.choice, weights.left_out};
}

OpenedWeights open_weights_in(const fs::path& folder, const Manifest& manifest, const std::string& entry) {
  std::string choice;
  const std::string prefix = naming(folder, [&] { return choose_entry(manifest.models, entry, choice); }) + '/';
  Source source = source_of(folder, manifest, 0);
  Contents weights;
  for (auto& [key, tensor] : source.contents.tensors) {
    if (key.starts_with(prefix) && !key.starts_with(prefix + "own/"))
      weights.tensors[key.substr(prefix.size())] = std::move(tensor);
  }
  source.contents = std::move(weights);
  return {std::move(source), choice};
}

void rename_and_transpose(StoredTensors& tensors, const WeightsOptions& options) {
  StoredTensors result;
  for (auto& [old_name, tensor] : tensors) {
    const std::string name = options.rename ? options.rename(old_name) : old_name;
    if (name.empty()) continue;
    if (is_readable(tensor) && options.transpose && options.transpose(name)) {
      if (tensor.shape.size() != 2) {
        throw CheckpointError(concat("\"", name, "\" cannot be transposed: its shape is ", text_of(tensor.shape), "."));
      }
      std::ranges::reverse(tensor.shape);
      for (StoredPart& part : tensor.parts) {
        for (Shape* field : {&part.offset, &part.shape, &part.strides}) std::ranges::reverse(*field);
      }
    }
    if (!result.emplace(name, std::move(tensor)).second) {
      throw CheckpointError(concat("\"", old_name, "\" is renamed to \"", name, "\", and so is another tensor."));
    }
  }
  tensors = std::move(result);
}

}  // namespace heddle::checkpoint
