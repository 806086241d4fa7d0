#pragma once

#include "examples/common/scratch_folder.h"

namespace heddle::testing {

using examples::ScratchFolder;

}  // namespace heddle::testing
