#pragma once

#include <c10/util/SmallVector.h>
#include <heddle/detail/compiled_call.h>

#include <exception>
#include <span>
#include <vector>

#include "graph/recorder.h"
#include "graph/runner.h"
#include "step/compile/job_view.h"

namespace heddle::compile {

inline constexpr const char* kRebinds = "assigns to a captured tensor or a buffer, instead of updating it in place";

/// A call's tensors, and after them the gradients of those that have one.
struct Arguments {
  explicit Arguments(std::vector<at::Tensor> given);

  /// Copies, with the same flags and gradients.
  [[nodiscard]] std::vector<at::Tensor> stand_ins() const;

  std::vector<at::Tensor> tensors;
  /// For each of the call's own tensors, the position of its gradient, or 0.
  c10::SmallVector<std::size_t, 8> gradient_at;
  /// For each of them, the first that is the same tensor.
  c10::SmallVector<std::size_t, 8> same_as;
};

/// A function's recording, after all that it did has been put back as far as that is possible.
struct DryRun {
  graph::Recording recording;
  std::size_t results = 0;
  std::string result_form;
  std::shared_ptr<const void> skeleton;
  /// What the function threw, unless that was the recorder's refusal.
  std::exception_ptr failure;

  /// Memory that the function made and still holds, so it has assigned to a variable. The graph's outputs end with
  /// these, each as all of its bytes.
  std::vector<c10::Storage> escaped;
  /// Whether it has also dropped memory that it found, as such a variable's old value. Numbers do not count.
  bool has_dropped_memory = false;

  /// The graph's inputs.
  [[nodiscard]] std::vector<at::Tensor> inputs(std::vector<at::Tensor> arguments) const;
};

DryRun record(const JobView& view, const Arguments& arguments, const std::string& form, detail::Rehearse rehearse,
              std::span<const at::Generator> generators);

/// Gives the variables that `first` assigned to their old values back, so that the function can run as written. To
/// learn which variable is which, `second` must be a dry run that came next. False if that was impossible.
bool take_back_assignments(const DryRun& first, const DryRun& second);

/// Runs `runner` in a second dry run, and says whether it computed what the function did.
bool repeats(const JobView& view, const Arguments& arguments, const DryRun& first, const graph::Runner& runner);

}  // namespace heddle::compile
