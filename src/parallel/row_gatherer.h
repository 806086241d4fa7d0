#pragma once

#include <heddle/call_site.h>

#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "comm/group.h"
#include "graph/recorder.h"

namespace heddle {

/// What the ranks bring to one `all_gather_rows`.
struct RowCounts {
  std::vector<std::int64_t> by_rank;
  /// Whether any rank's rows require a gradient. All ranks then take part in backward.
  bool with_gradient;

  bool operator==(const RowCounts&) const = default;
};

/// `Fabric::all_gather_rows`, as written and in plans.
///
/// A plan fixes the result's shape, which depends on other ranks, and a dry run cannot ask them. So a plan first
/// assumes that every rank has as many rows as this one. If that proves wrong, the call starts again with a plan for
/// the true counts. The gathers that it has made are kept for that, so the other ranks see each of them once.
class RowGatherer {
 public:
  /// Thrown by a plan that assumed other counts.
  struct OtherCounts : std::exception {};

  explicit RowGatherer(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  at::Tensor gather(const at::Tensor& rows, CallSite site);
  /// `position` is the number of gathers that the recording has already.
  at::Tensor record(graph::Recorder& recorder, std::size_t position, const at::Tensor& rows, CallSite site);

  /// Appends the counts that are known because the call has started again.
  void append_key(std::string& key) const;
  /// For a call that failed after it had started again.
  void forget_gathers() { made_ahead_.clear(); }

 private:
  struct Gathered {
    RowCounts counts;
    at::Tensor rows;
  };

  /// Without autograd.
  Gathered next(const at::Tensor& rows, bool with_gradient, CallSite site);
  [[nodiscard]] RowCounts assumed_counts(std::size_t position, const at::Tensor& rows) const;

  std::shared_ptr<Group> group_;
  /// By the last plan that ran, and by one that had to start again.
  std::vector<Gathered> made_by_plan_;
  std::deque<Gathered> made_ahead_;
};

}  // namespace heddle
