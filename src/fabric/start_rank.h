#pragma once

#include <memory>

#include "fabric/job_plan.h"
#include "launch/job.h"
#include "step/runtime.h"

namespace heddle {

/// Takes the calling rank's device and CPUs, and connects it to the others. Collective.
std::shared_ptr<detail::Runtime> start_rank(JobPlan plan, const Membership& member);

}  // namespace heddle
