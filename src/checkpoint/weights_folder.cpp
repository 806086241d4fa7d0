#include "checkpoint/weights_folder.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/lower_case.h"
#include "checkpoint/format/manifest.h"

namespace heddle::checkpoint {
namespace {

/// What transformers and diffusers write, in the order in which they look.
constexpr std::array kUsualNames = {"model.safetensors",
                                    "model.safetensors.index.json",
                                    "pytorch_model.bin",
                                    "pytorch_model.bin.index.json",
                                    "diffusion_pytorch_model.safetensors",
                                    "diffusion_pytorch_model.safetensors.index.json",
                                    "diffusion_pytorch_model.bin",
                                    "diffusion_pytorch_model.bin.index.json"};

std::optional<fs::path> usual_weights_in(const fs::path& folder) {
  for (const char* name : kUsualNames) {
    if (fs::is_regular_file(folder / name)) return folder / name;
  }
  for (const char* name : kUsualNames) {
    if (fs::path path = child_in_any_case(folder, name); fs::is_regular_file(path)) return path;
  }
  return std::nullopt;
}

/// Such as "diffusion_pytorch_model.fp16.safetensors" or "model.safetensors.index.fp16.json". Not one shard of several.
bool is_variant_name(const std::string& name) {
  const std::string stem = name.substr(0, name.find('.') + 1);
  const bool is_index = name.ends_with(".json") && name.find(".index.") != std::string::npos;
  const bool is_whole =
      (name.ends_with(".safetensors") || name.ends_with(".bin")) && name.find("-of-") == std::string::npos;
  return (stem == "model." || stem == "pytorch_model." || stem == "diffusion_pytorch_model." ||
          stem == "adapter_model.") &&
         (is_index || is_whole);
}

bool is_weights_name(const std::string& name) {
  constexpr std::array kExtensions = {".safetensors", ".pt", ".pth", ".bin", ".ckpt"};
  return std::ranges::any_of(kExtensions, [&](const char* extension) { return name.ends_with(extension); });
}

/// `matches` gets each name in lower case.
std::set<std::string> files_in(const fs::path& folder, bool (*matches)(const std::string&)) {
  std::set<std::string> names;
  for (const fs::path& child : fs::directory_iterator(folder)) {
    if (matches(in_lower_case(child.filename())) && fs::is_regular_file(child)) names.insert(child.filename());
  }
  return names;
}

}  // namespace

fs::path child_in_any_case(const fs::path& folder, const std::string& name) {
  std::error_code unlisted;
  if (fs::exists(folder / name, unlisted)) return folder / name;
  for (const fs::path& child : fs::directory_iterator(folder.empty() ? "." : folder, unlisted)) {
    if (in_lower_case(child.filename()) == in_lower_case(name)) return folder / child.filename();
  }
  return folder / name;
}

fs::path weights_in_folder(const fs::path& folder) {
  if (const auto usual = usual_weights_in(folder)) return *usual;
  if (!files_in(folder, [](const std::string& name) { return name.ends_with(".distcp"); }).empty()) {
    refuse_distributed_checkpoint(folder);
  }
  if (fs::exists(folder / "zero_to_fp32.py")) {
    throw CheckpointError(concat(folder.string(),
                                 " is a distributed checkpoint of DeepSpeed. Convert it first: python ",
                                 folder / "zero_to_fp32.py", ' ', folder, " converted"));
  }
  std::set<std::string> names = files_in(folder, is_variant_name);
  if (names.size() == 1) return folder / *names.begin();

  constexpr std::size_t kMostListed = 20;
  names.merge(files_in(folder, is_weights_name));
  throw CheckpointError(concat(
      "The folder ", folder.string(), " has none of these: a checkpoint's ", kManifestName, ", ", join(kUsualNames),
      ".", names.empty() ? "" : concat(" Name the file itself: ", join_first(names, kMostListed), ".")));
}

std::set<std::string> components_of_pipeline(const fs::path& folder) {
  std::set<std::string> names;
  if (usual_weights_in(folder) || !fs::exists(child_in_any_case(folder, "model_index.json"))) return names;
  for (const fs::path& child : fs::directory_iterator(folder)) {
    if (fs::is_directory(child) && (usual_weights_in(child) || !files_in(child, is_variant_name).empty())) {
      names.insert(child.filename());
    }
  }
  return names;
}

void refuse_distributed_checkpoint(const fs::path& folder) {
  throw CheckpointError(concat(folder.string(), " is a distributed checkpoint of PyTorch. Convert it first: ",
                               "python -m torch.distributed.checkpoint.format_utils dcp_to_torch ", folder,
                               " converted.pt"));
}

}  // namespace heddle::checkpoint
