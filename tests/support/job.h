#pragma once

#include <heddle/heddle.h>

#include <string>

#include "support/needs.h"

namespace heddle::testing {

/// The job that the command line asks for: --ranks=N, --strategy=NAME, and so on.
/// Every rank runs every test, and a failure on any of them fails the job.
Options job_options(Precision precision = "32-true");

inline Fabric launch_job(Precision precision = "32-true") { return launch(job_options(precision)); }

}  // namespace heddle::testing
