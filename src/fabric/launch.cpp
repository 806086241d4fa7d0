#include <heddle/fabric.h>

#include "comm/torchrun_store.h"
#include "fabric/job_plan.h"
#include "fabric/process_settings.h"
#include "fabric/start_rank.h"
#include "os/standard_streams.h"

namespace heddle {
namespace {

/// What only the rendezvous could tell.
void require_same_counts_as_met(Cluster cluster, const Membership& member, const Options& options) {
  cluster.local_size = member.placement.local_size;
  if (!cluster.num_nodes && member.board != nullptr) cluster.num_nodes = member.board->hosts();
  require_same_counts(cluster, options);
}

}  // namespace

Fabric launch(Options options) {
  reserve_standard_streams();
  const JobPlan plan = plan_job(std::move(options), RanksAre::kProcesses);
  auto settings = std::make_shared<SettingsClaim>(plan);
  const Membership member = join_job(plan.cluster, static_cast<int>(plan.devices.size()), plan.timeouts,
                                     [&] { return exchange_through_torchrun(plan.cluster, plan.timeouts.timeout); });
  require_same_counts_as_met(plan.cluster, member, plan.options);
  std::shared_ptr<detail::Runtime> runtime = start_rank(plan, member);
  runtime->settings = std::move(settings);
  return detail::Runtime::fabric_of(std::move(runtime));
}

}  // namespace heddle
