#pragma once

#include <string_view>

namespace heddle {

/// Compares names of Python's or C++'s classes without their packages or namespaces. `BlockImpl` is also `Block`.
inline bool is_class_named(std::string_view name, std::string_view wanted) {
  for (std::string_view* each : {&name, &wanted}) each->remove_prefix(each->find_last_of(".:", each->find('<')) + 1);
  return name == wanted || (name.starts_with(wanted) && name.substr(wanted.size()) == "Impl");
}

}  // namespace heddle
