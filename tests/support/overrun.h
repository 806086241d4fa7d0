#pragma once

#include <chrono>

namespace heddle::testing {

/// If the job is still running after `limit`, each rank prints the test that it is in and its threads' stacks, and
/// exits with status 124. Call it before the first `launch`, so that the ranks it starts share the deadline.
void report_overrun_after(std::chrono::seconds limit, int rank);

}  // namespace heddle::testing
