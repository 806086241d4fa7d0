#pragma once

#include <span>
#include <vector>

#include "graph/evidence.h"
#include "graph/graph.h"
#include "parallel/parameter.h"

/// What a plan does to `.grad()`, and what a dry run has there instead.
namespace heddle::compile {

/// While it lives, the parameters have copies of their gradients, and opaque stand-ins for those that are sharded.
class GradientStandIns {
 public:
  explicit GradientStandIns(std::span<Parameter* const> parameters);
  ~GradientStandIns();
  GradientStandIns(const GradientStandIns&) = delete;
  GradientStandIns& operator=(const GradientStandIns&) = delete;

 private:
  std::vector<std::pair<Parameter*, at::Tensor>> real_;
};

/// Whether a real gradient's values are out of a plan's reach.
bool is_unreadable(const at::Tensor& gradient);
/// Whether a stand-in has no values.
bool is_opaque(const at::Tensor& stand_in);
void note_gradients(std::span<Parameter* const> parameters, graph::Evidence& evidence);

/// Gives the parameters new stand-ins, as a real backward pass may give them new tensors. If `sharded`, those are
/// opaque. If `from_others`, so are new ones for parameters that only other ranks may have reached.
void renew_stand_ins(std::span<Parameter* const> parameters, bool sharded, bool from_others);

graph::Routine read_gradient(Parameter& parameter);
graph::Routine accumulate_gradient(Parameter& parameter, bool sharded);
graph::Routine assign_gradient(Parameter& parameter);
graph::Routine zero_gradient(Parameter& parameter);
graph::Routine reset_gradients(std::vector<Parameter*> parameters);

}  // namespace heddle::compile
