#pragma once

#include <string>

/// Which checkpoints `keep_last` takes for one series, by their names alone.
namespace heddle::checkpoint {

/// The name with a '0' for its last number, and for the last one that is labelled "epoch". Other numbers may tell runs
/// apart, as in "fold2-step100".
std::string series_of(std::string name);

/// The name with a '0' for every number, hexadecimal ones too. Names that agree in this may be meant as a series.
std::string outline_of(std::string name);

}  // namespace heddle::checkpoint
