#include "state/loaded_packs.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace heddle::checkpoint {
namespace {

/// The pack among `packs` that has the key, or null, and the number of its record.
template <class Packs>
auto find_record(Packs& packs, std::string_view key) {
  const std::string_view prefix = key.substr(0, key.find('/') + 1);
  const auto pack = packs.find(prefix);
  const auto number = pack != packs.end() ? pack->second.index.find(key.substr(prefix.size())) : std::nullopt;
  return std::pair(number ? &pack->second : nullptr, number.value_or(0));
}

}  // namespace

LoadedPacks::LoadedPacks(Source& source, const std::function<bool(const std::string&)>& is_wanted) {
  for (const auto& [key, stored] : source.contents.tensors) {
    if (!key.starts_with(kPackPrefix)) continue;
    const std::string entry = key.substr(kPackPrefix.size());
    if (!is_wanted(entry)) continue;
    const at::Tensor bytes = source.read_whole(stored);
    PackIndex index(bytes_of(bytes));
    std::vector<bool> asked(index.size());
    size_ += index.size();
    by_prefix_.emplace(entry + '/', Pack{bytes, std::move(index), std::move(asked)});
  }
}

std::optional<PackRecord> LoadedPacks::find(std::string_view key) const {
  const auto [pack, number] = find_record(by_prefix_, key);
  return pack != nullptr ? std::optional(pack->index.at(number)) : std::nullopt;
}

const StoredTensor& LoadedPacks::form_of(const PackedTensor& tensor) const {
  const auto [form, is_new] = forms_.try_emplace({tensor.dtype, tensor.shape, tensor.was_on_accelerator});
  if (is_new) form->second = {tensor.dtype, tensor.shape, {}, tensor.was_on_accelerator};
  return form->second;
}

bool LoadedPacks::note_asked(std::string_view key) {
  const auto [pack, number] = find_record(by_prefix_, key);
  if (pack != nullptr) pack->asked[number] = true;
  return pack != nullptr;
}

void LoadedPacks::list_unasked(std::vector<std::string>& keys) const {
  for (const auto& [prefix, pack] : by_prefix_) {
    for (std::size_t number = 0; number < pack.asked.size(); ++number) {
      if (!pack.asked[number]) keys.push_back(prefix + std::string(pack.index.at(number).key));
    }
  }
}

void copy_from_pack(const PackedTensor& tensor, const Part& into) {
  const c10::InferenceMode writable(into.values.is_inference());
  // The record's bytes are not aligned, as a tensor's must be.
  const at::Tensor whole = at::empty(tensor.shape, at::TensorOptions(scalar_type_of(*tensor.dtype)));
  std::ranges::copy(tensor.bytes, static_cast<char*>(whole.mutable_data_ptr()));
  into.values.copy_(box_in(whole, into));
}

}  // namespace heddle::checkpoint
