#include "state/exported/weights.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>

#include <map>
#include <tuple>

#include "checkpoint/local_shard.h"
#include "compat/storage.h"
#include "parallel/sharding/spill.h"
#include "state/exported/setting.h"

namespace heddle::exported {
namespace {

c10::Storage read_record(const checkpoint::File& file, const checkpoint::Record& record) {
  if (record.range.size() == 0) return storage_on_cpu(0);
  const auto read = [&](std::size_t start, void* into, std::size_t count) {
    file.read(record.range.start + start, into, count);
  };
  const auto verify = [&](std::string_view part, Group& group) {
    group.agree({concat("setup, reading bytes ", record.range.start, " to ", record.range.end, " of a .pt2 file")});
    const auto own =
        at::tensor({std::int64_t{checkpoint::extend_crc(0, part)}, static_cast<std::int64_t>(part.size())}, at::kLong);
    const at::Tensor all = at::empty({group.size(), 2}, at::kLong);
    group.all_gather(all.view(-1), own);
    std::uint32_t crc = 0;
    for (int rank = 0; rank < group.size(); ++rank) {
      const std::int64_t* theirs = all.const_data_ptr<std::int64_t>() + (2 * rank);
      crc = checkpoint::joined_crc(crc, theirs[0], theirs[1]);
    }
    checkpoint::naming(file.path(), [&] { require_crc(record, crc); });
  };
  return Spill::load({record.range.size(), read, verify});
}

}  // namespace

std::vector<at::Tensor> read_weights(const checkpoint::File& file, const pt2::Program& program,
                                     std::span<const std::optional<pt2::Weight>> weights) {
  const c10::InferenceMode ordinary_tensors(false);
  using Place = std::tuple<std::uint64_t, const checkpoint::Dtype*, std::int64_t, checkpoint::Shape, checkpoint::Shape,
                           pt2::Input::Role, bool>;
  std::map<std::uint64_t, c10::Storage> storages;
  std::map<Place, at::Tensor> tied;
  std::vector<at::Tensor> tensors(weights.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!weights[i]) continue;
    const auto& [record, dtype, shape, strides, offset, requires_grad, was_on_cpu] = *weights[i];
    const pt2::Input::Role role = program.inputs[i].role;
    at::Tensor& tensor = tied[{record.range.start, dtype, offset, shape, strides, role, requires_grad}];
    if (!tensor.defined() || tensor.numel() == 0) {
      c10::Storage& storage = storages[record.range.start];
      if (!storage) storage = read_record(file, record);
      tensor = tensor_on(storage, checkpoint::scalar_type_of(*dtype), shape, strides, offset);
      const bool is_trained = requires_grad && role == pt2::Input::Role::kParameter;
      tensor.set_requires_grad(is_trained && (tensor.is_floating_point() || tensor.is_complex()));
    }
    tensors[i] = tensor;
  }
  return tensors;
}

}  // namespace heddle::exported
