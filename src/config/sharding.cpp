#include "config/sharding.h"

#include <algorithm>
#include <array>

namespace heddle {
namespace {

struct Named {
  Strategy name;
  Sharding sharding;
};

constexpr auto kStrategies = std::to_array<Named>({
    {"ddp", {0}},
    {"zero1", {1}},
    {"zero2", {2}},
    {"fsdp", {3}},
    {"zero1_offload", {1, true}},
    {"zero2_offload", {2, true}},
    {"fsdp_cpu_offload", {3, true, true}},
    {"auto", {0}},
    {"deepspeed", {2}},
});

}  // namespace

Sharding sharding_of(Strategy strategy) { return std::ranges::find(kStrategies, strategy, &Named::name)->sharding; }

Strategy name_of(const Sharding& sharding) {
  return std::ranges::find_if(kStrategies,
                              [&](const Named& known) {
                                return known.sharding.stage == sharding.stage &&
                                       known.sharding.offloads_optimizer == sharding.offloads_optimizer;
                              })
      ->name;
}

}  // namespace heddle
