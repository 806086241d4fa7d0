#include "comm/mesh.h"
#include "launch/job.h"
#include "os/environment.h"
#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {
namespace {

HEDDLE_NEEDS(Backend, kSeveralRanks, kOneStrategy, kOneNode);

// Reduce-scatter and 16-bit reductions have no counterpart in Fabric's API.
TEST(Backend, ReducesAndScattersEveryFloatingDtype) {
  const int ranks = launch_job().world_size();
  const Membership member =
      join_job(detect_cluster(job_options()), ranks, {std::chrono::seconds(60), Options().watchdog});
  const int rank = member.placement.rank;
  const HostBackend backend =
      read_variable("HEDDLE_BACKEND") == "gloo" ? HostBackend::kGloo : HostBackend::kSharedMemory;
  const Mesh mesh = connect_mesh({member.board, backend, std::chrono::seconds(60)}, "backend_test", member.placement,
                                 {}, {"the test"});
  Transport& group = *mesh.world;

  for (const auto dtype : {torch::kFloat, torch::kDouble, torch::kHalf, torch::kBFloat16}) {
    for (const std::int64_t each : {1, 33, 200003}) {
      // Small multiples of the rank count, so that every sum and mean is exact in every dtype.
      const auto inputs =
          torch::randint(-4, 4, {ranks, ranks, each}, at::detail::createCPUGenerator(each), dtype) * ranks;
      const auto own = torch::empty({each}, dtype);
      group.reduce_scatter(own, inputs[rank], Reduce::kSum);
      EXPECT_TRUE(near(own, inputs.sum(0)[rank], 0)) << dtype << each;
      group.reduce_scatter(own, inputs[rank], Reduce::kMean);
      EXPECT_TRUE(near(own, inputs.to(torch::kDouble).mean(0)[rank], 0)) << dtype << each;
      const auto all = inputs[rank].clone();
      group.all_reduce(all, Reduce::kMean);
      EXPECT_TRUE(near(all, inputs.to(torch::kDouble).mean(0), 0)) << dtype << each;
    }
  }
}

}  // namespace
}  // namespace heddle::testing
