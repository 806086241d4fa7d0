#pragma once

namespace heddle {

/// Where a rank stands in its job.
struct Placement {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_size = 1;
  int node_rank = 0;
};

}  // namespace heddle
