#include "checkpoint/weights_writer.h"

#include <algorithm>

#include "base/lower_case.h"
#include "checkpoint/format/state_dict_pickle.h"
#include "checkpoint/replace_file.h"
#include "checkpoint/weights_reader.h"

namespace heddle::checkpoint {
namespace {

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

void write_weights(const fs::path& path, std::span<const TensorHeading> tensors, const TensorValues& values) {
  const std::string extension = in_lower_case(path.extension());
  const bool is_torch = extension == ".pt" || extension == ".pth" || extension == ".bin";
  if (!is_torch && extension != ".safetensors") {
    throw CheckpointError(
        concat("The name of ", path.string(), " must say its format: end it in .safetensors or .pt."));
  }
  replace_file(path, "one model's weights", holds_only_weights, [&](File& file) {
    if (is_torch) {
      return write_torch_file([&](std::string_view bytes) { file.append(bytes); }, state_dict_pickle(tensors),
                              tensors.size(), [&](std::size_t index) { return packed(values(index)); });
    }
    warn_of_pairs(path, tensors);
    file.append(safetensors_prefix(tensors));
    for (std::size_t index = 0; index < tensors.size(); ++index) file.append(bytes_of(packed(values(index))));
  });
}

}  // namespace heddle::checkpoint
