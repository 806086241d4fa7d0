#include "data/gather.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <heddle/error.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/describe.h"
#include "base/json.h"
#include "base/text.h"
#include "comm/shared_outcome.h"
#include "comm/value_collectives.h"

namespace heddle {
namespace {

[[noreturn]] void refuse_gather(const auto&... parts) { throw UsageError(concat("[gather_in_order] ", parts...)); }

/// Undefined if there are no batches.
at::Tensor join_batches(const std::vector<at::Tensor>& batches) {
  for (const at::Tensor& batch : batches) {
    if (!batch.defined() || batch.dim() == 0 || batch.layout() != at::kStrided)
      refuse_gather("Each batch needs a dense tensor with a row for each sample.");
    if (batch.sizes().slice(1) != batches[0].sizes().slice(1) || batch.dtype() != batches[0].dtype())
      refuse_gather("The rows of ", describe(batches[0]), " and ", describe(batch), " differ. Pad them to one shape.");
  }
  return batches.empty() ? at::Tensor() : at::cat(batches).detach();
}

/// A tensor of no rows, shaped as those of the ranks that have some.
at::Tensor common_form(Group& group, const at::Tensor& own, c10::Device device) {
  std::string form;  // the dtype, whether it is on the CPU, and the shape of a row
  if (own.defined()) {
    std::vector<std::int64_t> numbers = {static_cast<std::int64_t>(own.scalar_type()), own.is_cpu() ? 1 : 0};
    numbers.insert(numbers.end(), own.sizes().begin() + 1, own.sizes().end());
    form = encode_json(numbers);
  }
  const std::vector<std::string> forms = group.all_gather(form);
  const std::vector<std::string> names =
      group.all_gather(own.defined() ? concat(describe(own), " on ", own.device()) : "");
  const auto first = std::ranges::find_if(forms, [](const auto& each) { return !each.empty(); }) - forms.begin();
  if (first == group.size()) return at::empty({0});
  for (int rank = 0; rank < group.size(); ++rank) {
    if (!forms[rank].empty() && forms[rank] != forms[first])
      refuse_gather("Rank ", first, " has ", names[first], ", and rank ", rank, " has ", names[rank],
                    ". Their rows must be alike.");
  }
  const auto numbers = decode_json<std::vector<std::int64_t>>(forms[first]).value();
  std::vector<std::int64_t> sizes = {0};
  sizes.insert(sizes.end(), numbers.begin() + 2, numbers.end());
  return at::empty(sizes,
                   at::dtype(static_cast<c10::ScalarType>(numbers[0])).device(numbers[1] != 0 ? at::kCPU : device));
}

}  // namespace

at::Tensor gather_in_order(Group& group, const std::optional<std::vector<std::int64_t>>& samples,
                           const std::vector<at::Tensor>& rows, c10::Device device, CallSite site) {
  at::Tensor own;
  std::vector<std::int64_t> indices;
  const auto failure = share_outcome(group, {"gather_in_order", site}, [&] {
    own = join_batches(rows);
    indices.resize(own.defined() ? own.size(0) : 0);
    std::iota(indices.begin(), indices.end(), 0);
    if (samples && samples->size() != indices.size())
      refuse_gather("There are ", indices.size(), " rows for the ", samples->size(),
                    " samples of the loader's last pass.");
    if (samples) indices = *samples;
  });
  if (failure) std::rethrow_exception(failure);
  const at::Tensor form = common_form(group, own, device);

  detail::Leaves most{{std::int64_t{std::ssize(indices)}}, {}};
  all_reduce(group, most, Reduce::kMax, site);
  std::vector<std::int64_t> sizes = form.sizes().vec();
  sizes[0] = std::get<std::int64_t>(most.values[0]);
  const at::Tensor padded = form.new_zeros(sizes);
  if (own.defined()) padded.narrow(0, 0, own.size(0)).copy_(own);
  indices.resize(sizes[0], -1);
  const at::Tensor all_indices = all_gather(group, at::tensor(indices, at::kLong), site);

  std::map<std::int64_t, std::int64_t> row_of_sample;
  for (std::int64_t row = 0; row < all_indices.numel(); ++row)
    row_of_sample.emplace(all_indices.const_data_ptr<std::int64_t>()[row], row);
  row_of_sample.erase(-1);
  indices.clear();
  for (const auto& [sample, row] : row_of_sample) {
    if (sample != std::ssize(indices)) {
      refuse_gather("The loader's last pass left out sample ", indices.size(),
                    ", so later rows would be out of place. ", "Gather after a whole pass, without drop_last.");
    }
    indices.push_back(row);
  }
  return all_gather(group, padded, site)
      .flatten(0, 1)
      .index_select(0, at::tensor(indices, at::kLong).to(padded.device()));
}

}  // namespace heddle
