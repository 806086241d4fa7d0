#pragma once

#include <set>
#include <string>

#include "checkpoint/file.h"

/// Finds the weights in a folder that another program wrote. Names match in upper or lower case.
namespace heddle::checkpoint {

/// `folder / name`, unless that is missing and the folder has the name in another case.
fs::path child_in_any_case(const fs::path& folder, const std::string& name);

/// The file of weights, or the index. Throws if there is none, or if several could be meant.
fs::path weights_in_folder(const fs::path& folder);

/// The subfolders with weights, if the folder is a diffusers pipeline and has no weights of its own.
std::set<std::string> components_of_pipeline(const fs::path& folder);

/// Names the command that turns a folder of `torch.distributed.checkpoint` into one file.
[[noreturn]] void refuse_distributed_checkpoint(const fs::path& folder);

}  // namespace heddle::checkpoint
