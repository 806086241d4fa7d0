#pragma once

#include <heddle/detail/tree.h>

#include <span>
#include <string>
#include <vector>

#include "state/exported/setting.h"

/// A call's values, to and from the flat lists that a graph has.
namespace heddle::exported {

using detail::Tree;

/// As Python would print it, with "Tensor" for each.
std::string text_of(const Tree& tree);

/// A number, a string or None.
Tree constant_leaf(const pt2::Argument& argument);

/// The leaves of `forward`'s arguments in the program's order. Those that the export has fixed may be left out, and are
/// then null. Throws a `UsageError` if they are nested otherwise.
std::vector<const Tree*> leaves_of_arguments(const pt2::Program& program, const std::vector<Tree>& arguments);

Tree nested(const pt2::TreeSpec& spec, std::span<Tree> leaves);
/// The reverse, which adds to `leaves`.
pt2::TreeSpec flattened(const Tree& tree, std::vector<const Tree*>& leaves);

}  // namespace heddle::exported
