#pragma once

#include <heddle/logger.h>

#include <map>
#include <string>

namespace heddle {

struct StoredHyperparams {
  std::map<std::string, Hyperparam> values;
  /// Lines that `yaml_of` did not write.
  std::string other_lines;
};

/// The text of hparams.yaml: a line for each value.
std::string yaml_of(const std::map<std::string, Hyperparam>& values);
StoredHyperparams hyperparams_in(const std::string& yaml);

}  // namespace heddle
