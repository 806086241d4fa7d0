#pragma once

#include <heddle/fabric.h>

#include <span>
#include <vector>

#include "graph/recorder.h"
#include "step/compile/job_view.h"

namespace heddle::compile {

/// While it lives, it turns this thread's calls that use a job's gradients into nodes. It also records what the
/// function has done to `.grad()` in between, which no operator shows.
class Trace {
 public:
  Trace(const JobView& view, graph::Recorder& recorder);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Null unless this thread is recording. It refuses if that is for another job.
  static Trace* of(const detail::Runtime& job);

  void backward(const at::Tensor& loss, BackwardOptions options, CallSite site);
  at::Tensor clip(const torch::optim::Optimizer& optimizer, const ClipOptions& options, CallSite site);
  void step(torch::optim::Optimizer& optimizer, std::int64_t number);
  at::Tensor all_gather_rows(const at::Tensor& rows, CallSite site) {
    return view_.job().row_gatherer.record(recorder_, row_gathers_++, rows, site);
  }

  /// Records what is left of the function's effects on the models.
  void finish();
  [[nodiscard]] bool has_run_backward() const { return has_run_backward_; }

 private:
  void expose_gradients();
  void record_resets();
  void record_changed_gradients();
  void run_autograd(const at::Tensor& loss, bool retain_graph);
  [[nodiscard]] std::vector<Parameter*> parameters() const;

  const JobView& view_;
  graph::Recorder& recorder_;
  JobView::Flags first_flags_;
  /// The gradients as the graph so far leaves them.
  std::vector<at::Tensor> recorded_;
  /// Since the gradients were last compared in full.
  std::uint64_t operators_ = 0;
  std::size_t row_gathers_ = 0;
  bool has_run_backward_ = false;
};

}  // namespace heddle::compile
