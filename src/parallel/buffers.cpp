#include "parallel/buffers.h"

#include <algorithm>
#include <ranges>

#include "base/describe.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"

namespace heddle {
namespace {

/// By the model's number, a slash and the buffer's name.
using BufferForms = std::map<std::string, std::string>;

/// A dimension that is expanded travels as one element.
bool is_expanded(const at::Tensor& tensor, std::int64_t dim) {
  return tensor.layout() == at::kStrided && tensor.stride(dim) == 0 && tensor.size(dim) > 1;
}

std::string form_of_buffer(const at::Tensor& buffer) {
  std::string form = describe(buffer);
  if (buffer.layout() != at::kStrided) form += ", sparse";
  for (std::int64_t dim = 0; dim < buffer.dim(); ++dim) {
    if (is_expanded(buffer, dim)) form += concat(", expanded along ", dim);
  }
  return buffer.is_cpu() ? form : concat(form, " on ", buffer.device().type());
}

std::string form_in(const BufferForms& forms, const std::string& key) {
  const auto entry = forms.find(key);
  return entry == forms.end() ? "missing" : entry->second;
}

BufferForms forms_in(const std::string& message) {
  const auto words = decode_json<std::vector<std::string>>(message).value_or(std::vector<std::string>());
  BufferForms forms;
  for (std::size_t i = 0; i + 1 < words.size(); i += 2) forms[words[i]] = words[i + 1];
  return forms;
}

}  // namespace

std::uint64_t fingerprint_of_forms(std::span<const at::Tensor> buffers) {
  std::uint64_t print = 0;
  for (const at::Tensor& buffer : buffers) {
    print = mix(mix(print, static_cast<int>(buffer.scalar_type())), static_cast<int>(buffer.layout()));
    print = mix(mix(print, static_cast<int>(buffer.device().type())), buffer.dim());
    for (std::int64_t dim = 0; dim < buffer.dim(); ++dim)
      print = mix(print, is_expanded(buffer, dim) ? -buffer.size(dim) : buffer.size(dim));
  }
  return print;
}

BufferMatch match_buffers(Group& group, const std::map<std::int64_t, const torch::nn::Module*>& models) {
  std::map<std::string, at::Tensor> buffers;
  for (const auto& [number, model] : models) {
    for (const auto& item : model->named_buffers()) buffers.emplace(concat(number, "/", item.key()), *item);
  }
  std::vector<std::string> words;
  for (const auto& [key, buffer] : buffers) words.insert(words.end(), {key, form_of_buffer(buffer)});
  const std::string own = encode_json(words);

  BufferMatch match;
  const std::vector<std::string> prints = group.all_gather(std::to_string(fingerprint(own)));
  if (std::ranges::count(prints, prints[0]) < group.size()) {
    const std::vector<std::string> messages = group.all_gather(own);
    const BufferForms first = forms_in(messages[0]);
    for (int rank = 1; rank < group.size(); ++rank) {
      const BufferForms other = forms_in(messages[rank]);
      for (const BufferForms* forms : {&first, &other}) {
        for (const std::string& key : *forms | std::views::keys) {
          if (form_in(first, key) == form_in(other, key)) continue;
          buffers.erase(key);
          if (!match.difference.empty()) continue;
          match.difference =
              concat("Buffer \"", key.substr(key.find('/') + 1), "\" is ", form_in(first, key), " on rank ",
                     group.members()[0], " and ", form_in(other, key), " on rank ", group.members()[rank]);
        }
      }
    }
  }
  std::ranges::copy(buffers | std::views::values, std::back_inserter(match.alike));
  return match;
}

}  // namespace heddle
