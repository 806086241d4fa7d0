#pragma once

#include "cluster/job_board.h"
#include "launch/supervisor.h"

namespace heddle {

/// For a rank that has left a failed job. Makes sure that the host's other ranks end, and that one of them prints the
/// cause, once and after all their output. `supervisor` is null unless this rank started them.
void shut_down_failed_job(JobBoard& board, Supervisor* supervisor);

void flush_output();
/// Ends the process without running exit handlers.
[[noreturn]] void flush_and_exit(int status);

}  // namespace heddle
