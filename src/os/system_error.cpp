#include <heddle/error.h>

#include <cerrno>
#include <system_error>

#include "base/text.h"
#include "os/platform.h"

namespace heddle::platform {

void throw_system_error(std::string_view action) {
  const int error = errno;
  throw Error(concat("[heddle] cannot ", action, ": ", std::generic_category().message(error), "."));
}

}  // namespace heddle::platform
