#include "os/standard_streams.h"

#include <fcntl.h>
#include <unistd.h>

#include "os/descriptor.h"

namespace heddle {
namespace {

// Before a rank joins its parent's job, and before the program opens files of its own.
[[gnu::constructor(999)]] void reserve_standard_streams_before_main() { reserve_standard_streams(); }

}  // namespace

void reserve_standard_streams() {
  // `open` gives the lowest free descriptor. These are inherited on purpose, as the streams would be.
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDWR);
  if (descriptor >= 0) close(descriptor);
}

int above_standard_streams(int descriptor) {
  if (descriptor < 0 || descriptor > STDERR_FILENO) return descriptor;
  const Descriptor misplaced(descriptor);
  return fcntl(misplaced.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

}  // namespace heddle
