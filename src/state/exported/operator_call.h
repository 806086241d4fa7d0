#pragma once

#include "state/exported/builder.h"
#include "state/exported/lowering.h"

namespace heddle::exported {

/// Where a node stands, and where its findings go.
struct Context {
  const Resolved& resolved;
  const Setting& setting;
  ModeFindings& modes;
  /// The node's. One that names no module belongs to that of the node before it.
  std::size_t module = 0;
  bool in_autocast_region = false;
  bool in_recomputed_call = false;

  [[nodiscard]] bool is_training() const { return setting.training[module]; }
};

/// Adds a call of the node's operator, with the mode, device and dtypes of the setting.
void add_operator_call(const pt2::Node& node, const c10::OperatorHandle& op, const Context& context, Builder& builder);

/// Whether one of the program's inputs is a weight of a module in evaluation mode.
bool is_in_evaluation(std::size_t input, const Context& context);
/// Whether to leave out a write to one of the program's inputs, because BatchNorm makes none in evaluation mode.
bool skips_write(std::size_t input, const Context& context);

}  // namespace heddle::exported
