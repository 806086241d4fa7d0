#include "state/exported/argument_check.h"

#include <heddle/error.h>

#include "base/describe.h"
#include "checkpoint/local_shard.h"

namespace heddle::exported {

void check_arguments(const std::vector<const Tree*>& leaves, const pt2::Program& program, const pt2::InputRules& rules,
                     const std::filesystem::path& path) {
  const auto refuse = [&](const auto&... problem) {
    throw UsageError(concat("[ExportedModule] The inputs do not fit ", path.string(), ": ", problem..., "."));
  };
  std::vector<checkpoint::Shape> shapes(leaves.size());
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i] == nullptr) continue;
    const auto& [name, input, form] = rules.leaves()[i];
    const Tree& given = *leaves[i];
    const auto misfit = [&, &name = name](const auto&... expected) {
      refuse('"', name, "\" is ", given.tensor.defined() ? describe(given.tensor) : concat(given.plain), ", but ",
             expected...);
    };
    if (form == nullptr) {
      const Tree fixed = constant_leaf(program.graph.inputs[input]);
      const bool are_numbers = given.plain.isScalar() && fixed.plain.isScalar();
      const bool fits = are_numbers ? given.plain.toScalar().toDouble() == fixed.plain.toScalar().toDouble()
                                    : !given.tensor.defined() && given.plain == fixed.plain;
      if (!fits) misfit("the export fixed it at ", fixed.plain);
    } else if (form->dtype == nullptr) {
      if (!given.plain.isInt()) misfit("was a whole number in the export");
      shapes[i] = {given.plain.toInt()};
    } else {
      const c10::ScalarType dtype = checkpoint::scalar_type_of(*form->dtype);
      const bool fits = given.tensor.defined() && (given.tensor.scalar_type() == dtype ||
                                                   (given.tensor.is_floating_point() && c10::isFloatingType(dtype)));
      if (!fits) misfit("was a tensor of ", dtype, " in the export");
      shapes[i] = given.tensor.sizes().vec();
    }
  }
  if (const auto problem = rules.problem_with(shapes))
    refuse(*problem, ". To let sizes vary, pass dynamic_shapes to torch.export.export");
}

}  // namespace heddle::exported
