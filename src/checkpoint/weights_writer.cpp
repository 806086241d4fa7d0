#include "checkpoint/weights_writer.h"

#include <algorithm>

#include "base/lower_case.h"
#include "base/unique_digits.h"
#include "checkpoint/torch_file.h"
#include "checkpoint/weights_reader.h"

namespace heddle::checkpoint {
namespace {

void require_replaceable(const fs::path& path) {
  if (!fs::exists(path)) return;
  try {
    if (fs::is_regular_file(path) && (fs::is_empty(path) || holds_only_weights(path))) return;
  } catch (const Inaccessible&) {
    throw;
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch)
  }
  throw CheckpointError(
      concat(path.string(), " holds something other than one model's weights, which Heddle does not overwrite."));
}

/// The file need not exist yet. `fs::exists` has thrown by now if the links form a loop.
fs::path behind_links(fs::path path) {
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return path;
}

/// Beside `path`, in place of any that a killed write left there.
File create_partial_file(const fs::path& path) {
  const std::string prefix = concat('.', path.filename().string(), ".heddle-partial-");
  for (const fs::path& sibling : fs::directory_iterator(path.parent_path())) {
    if (sibling.filename().string().starts_with(prefix) && File::open(sibling, File::Links::kRefuse).try_lock())
      fs::remove(sibling);
  }
  File file = File::create(path.parent_path() / (prefix + unique_digits()));
  std::ignore = file.try_lock();
  return file;
}

void warn_of_pairs(const fs::path& path, std::span<const TensorHeading> tensors) {
  const auto found =
      std::ranges::find_if(tensors, [](const auto& tensor) { return is_written_as_pairs(*tensor.dtype); });
  if (found == tensors.end()) return;
  notice(concat("safetensors has no complex128, so ", path.string(), " has tensors such as \"", found->name,
                "\" as pairs of float64. Heddle reads them back; Python needs torch.view_as_complex, or a .pt file."));
}

}  // namespace

void sort_for_writing(std::vector<TensorHeading>& tensors) {
  std::ranges::stable_sort(tensors, std::greater(), [](const TensorHeading& tensor) { return tensor.dtype->bytes; });
}

void write_weights(const fs::path& path, std::span<const TensorHeading> tensors,
                   const std::function<at::Tensor(std::size_t)>& values) {
  const std::string extension = in_lower_case(path.extension());
  const bool is_torch = extension == ".pt" || extension == ".pth" || extension == ".bin";
  if (!is_torch && extension != ".safetensors") {
    throw CheckpointError(
        concat("The name of ", path.string(), " must say its format: end it in .safetensors or .pt."));
  }
  require_replaceable(path);
  const fs::path target = behind_links(path);
  create_folders_durably(target.parent_path());
  File file = create_partial_file(target);
  try {
    file.take_permissions_of(target);
    if (is_torch) {
      write_torch_file(file, tensors, [&](std::size_t index) { return packed(values(index)); });
    } else {
      warn_of_pairs(path, tensors);
      file.append(safetensors_prefix(tensors));
      for (std::size_t index = 0; index < tensors.size(); ++index) file.append(bytes_of(packed(values(index))));
    }
    file.flush_to_disk();
    rename_durably(file.path(), target);
  } catch (...) {
    std::error_code renamed;
    fs::remove(file.path(), renamed);
    throw;
  }
}

}  // namespace heddle::checkpoint
