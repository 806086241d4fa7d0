#include "parallel/row_gatherer.h"

#include <ATen/ATen.h>
#include <heddle/error.h>
#include <torch/autograd.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace heddle {
namespace {

/// Which rows of the joined tensor are whose.
struct RowSplit final : torch::CustomClassHolder {
  RowSplit(std::shared_ptr<Group> ranks, RowCounts rows, CallSite where)
      : group(std::move(ranks)), counts(std::move(rows)), site(where) {}

  [[nodiscard]] std::int64_t own() const { return counts.by_rank[group->rank()]; }
  [[nodiscard]] std::int64_t most() const { return std::ranges::max(counts.by_rank); }
  [[nodiscard]] std::int64_t start_of(int rank) const {
    return std::reduce(counts.by_rank.begin(), counts.by_rank.begin() + rank);
  }
  [[nodiscard]] std::int64_t total() const { return start_of(group->size()); }
  [[nodiscard]] bool is_even() const { return total() == most() * group->size(); }
  [[nodiscard]] std::string text() const { return concat("all_gather_rows of ", join(counts.by_rank, " + "), " rows"); }

  std::shared_ptr<Group> group;
  RowCounts counts;
  CallSite site;
};
using SharedSplit = c10::intrusive_ptr<RowSplit>;

bool wants_gradient(const at::Tensor& rows) { return at::GradMode::is_enabled() && rows.requires_grad(); }

void require_rows(const at::Tensor& rows) {
  if (!rows.defined() || rows.layout() != at::kStrided || rows.is_nested() || rows.dim() == 0) {
    throw UsageError(
        "[all_gather_rows] It takes a dense tensor with at least one dimension. A rank without rows passes one whose "
        "first dimension is 0.");
  }
}

at::Tensor zero_rows_like(const at::Tensor& rows, std::int64_t count) {
  c10::DimVector sizes(rows.sizes());
  sizes[0] = count;
  return at::zeros(sizes, rows.options());
}

/// Transfers take equal parts, so both directions pad each rank's rows to the largest count.
at::Tensor join_rows(const RowSplit& split, const at::Tensor& rows) {
  at::Tensor padded = zero_rows_like(rows, split.most() * split.group->size());
  const at::Tensor own = padded.narrow(0, split.group->rank() * split.most(), split.most());
  own.narrow(0, 0, split.own()).copy_(rows.detach());
  split.group->all_gather(padded, own);
  if (split.is_even()) return padded;
  std::vector<at::Tensor> parts;
  parts.reserve(split.counts.by_rank.size());
  for (const std::int64_t count : split.counts.by_rank)
    parts.push_back(padded.narrow(0, std::ssize(parts) * split.most(), count));
  return at::cat(parts);
}

/// Every rank's loss depends on this rank's rows, so their gradient is the sum over the ranks. If all computed one
/// loss, that is N times one process's, which the averaging of the parameters' gradients takes back.
at::Tensor sum_own_rows(const RowSplit& split, const at::Tensor& all) {
  const at::Tensor padded = zero_rows_like(all, split.most() * split.group->size());
  for (int rank = 0; rank < split.group->size(); ++rank) {
    const std::int64_t count = split.counts.by_rank[rank];
    padded.narrow(0, rank * split.most(), count).copy_(all.detach().narrow(0, split.start_of(rank), count));
  }
  const at::Tensor own = zero_rows_like(all, split.most());
  const auto numbers = [](const at::Tensor& tensor) { return tensor.is_complex() ? at::view_as_real(tensor) : tensor; };
  split.group->reduce_scatter(numbers(own), numbers(padded), Reduce::kSum);
  return own.narrow(0, 0, split.own()).variable_data();
}

/// What a dry run has in place of either transfer: `count` rows that repeat those given.
at::Tensor pretend_rows(const at::Tensor& rows, std::int64_t count) {
  if (rows.size(0) == 0) return zero_rows_like(rows, count);
  const at::Tensor indices = at::arange(count, at::kLong).remainder(rows.size(0));
  return rows.detach().index_select(0, indices.to(rows.device()));
}

at::Tensor transfer_in_backward(const SharedSplit& split, bool joins, const at::Tensor& gradient) {
  const std::string name = (joins ? "the second backward of " : "the backward of ") + split->text();
  if (graph::Recorder* recorder = graph::Recorder::active()) {
    const auto run = [=](graph::Invocation& call) {
      call.results = {transfer_in_backward(split, joins, call.arguments[0])};
    };
    const auto stand_in = [count = joins ? split->total() : split->own()](graph::Invocation& call) {
      call.results = {pretend_rows(call.arguments[0], count)};
    };
    return recorder->call({name, run, stand_in}, {gradient})[0];
  }
  const auto admitted = split->group->gate()->admit_pass();
  split->group->agree({name, split->site, /*same_site=*/true});
  return joins ? join_rows(*split, gradient) : sum_own_rows(*split, gradient);
}

/// Ties the result of a transfer to its input. Each of the two transfers is the other's gradient.
struct RowTransfer : torch::autograd::Function<RowTransfer> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& /*input*/,
                            const SharedSplit& split, bool joins, const std::function<at::Tensor()>& transfer) {
    context->saved_data["split"] = c10::IValue::make_capsule(split);
    context->saved_data["joins"] = joins;
    return transfer();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto split = c10::static_intrusive_pointer_cast<RowSplit>(context->saved_data["split"].toCapsule());
    const bool joins = !context->saved_data["joins"].toBool();
    const std::function<at::Tensor()> transfer = [&] { return transfer_in_backward(split, joins, gradients[0]); };
    return {apply(gradients[0], split, joins, transfer), {}, {}, {}};
  }
};

at::Tensor join_with_gradient(const SharedSplit& split, const at::Tensor& rows,
                              const std::function<at::Tensor()>& transfer) {
  if (!split->counts.with_gradient || !at::GradMode::is_enabled()) return transfer();
  // A rank whose rows need no gradient, as when it has none, must still give the others its share of theirs.
  return RowTransfer::apply(rows.requires_grad() ? rows : zero_rows_like(rows, split->own()).requires_grad_(), split,
                            true, transfer);
}

}  // namespace

RowGatherer::Gathered RowGatherer::next(const at::Tensor& rows, bool with_gradient, CallSite site) {
  const ThreadGate::Collective turn(group_->gate());
  if (!made_ahead_.empty()) {
    Gathered made = std::move(made_ahead_.front());
    made_ahead_.pop_front();
    if (made.counts.by_rank[group_->rank()] == rows.size(0) && made.rows.sizes().slice(1) == rows.sizes().slice(1))
      return made;
    forget_gathers();
    throw UsageError(
        "[compile] A call started again because the ranks have different numbers of rows, and then gave "
        "all_gather_rows another shape. Pass what changes as an argument.");
  }
  const std::string what = concat("all_gather_rows of ", rows.scalar_type(), " rows of shape ", rows.sizes().slice(1),
                                  " on ", c10::DeviceTypeName(rows.device().type(), /*lower_case=*/true));
  RowCounts counts{{}, false};
  for (const Facts& facts :
       group_->agreement().agree({what, site, /*same_site=*/true}, {rows.size(0), with_gradient ? 1 : 0})) {
    counts.by_rank.push_back(facts[0]);
    counts.with_gradient = counts.with_gradient || facts[1] != 0;
  }
  return {counts, join_rows(RowSplit(group_, counts, site), rows)};
}

at::Tensor RowGatherer::gather(const at::Tensor& rows, CallSite site) {
  require_rows(rows);
  if (group_->size() == 1) return rows.clone(at::MemoryFormat::Contiguous);
  const Gathered all = next(rows, wants_gradient(rows), site);
  return join_with_gradient(c10::make_intrusive<RowSplit>(group_, all.counts, site), rows, [&] { return all.rows; });
}

RowCounts RowGatherer::assumed_counts(std::size_t position, const at::Tensor& rows) const {
  if (position < made_ahead_.size()) return made_ahead_[position].counts;
  // Later gathers are usually of the same samples, such as their labels.
  if (!made_ahead_.empty() && made_ahead_.back().counts.by_rank[group_->rank()] == rows.size(0))
    return {made_ahead_.back().counts.by_rank, wants_gradient(rows)};
  return {std::vector(group_->size(), rows.size(0)), wants_gradient(rows)};
}

at::Tensor RowGatherer::record(graph::Recorder& recorder, std::size_t position, const at::Tensor& rows, CallSite site) {
  require_rows(rows);
  if (group_->size() == 1) return gather(rows, site);
  const auto split = c10::make_intrusive<RowSplit>(group_, assumed_counts(position, rows), site);
  const auto run = [this, split, position, with_gradient = wants_gradient(rows)](graph::Invocation& call) {
    if (position == 0) made_by_plan_.clear();
    const Gathered& all = made_by_plan_.emplace_back(next(call.arguments[0], with_gradient, split->site));
    if (all.counts != split->counts) {
      made_ahead_.insert(made_ahead_.begin(), made_by_plan_.begin(), made_by_plan_.end());
      made_by_plan_.clear();
      throw OtherCounts();
    }
    call.results = {all.rows.clone()};  // the function may write to it
  };
  const auto stand_in = [split](graph::Invocation& call) {
    call.results = {pretend_rows(call.arguments[0], split->total())};
  };
  const graph::Routine routine{
      .name = "fabric." + split->text(), .run = run, .stand_in = stand_in, .may_restart = true};
  return join_with_gradient(split, rows, [&] { return recorder.call(routine, {rows})[0]; });
}

void RowGatherer::append_key(std::string& key) const {
  for (const Gathered& made : made_ahead_)
    key += concat(made.counts.with_gradient, '/', join(made.counts.by_rank), ';');
}

}  // namespace heddle
