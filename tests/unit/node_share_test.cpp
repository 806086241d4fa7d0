#include "fabric/node_share.h"

#include <fstream>
#include <numeric>

#include "base/text.h"
#include "comm/nccl/settings.h"
#include "os/socket.h"
#include "support/expect.h"
#include "support/scoped_variables.h"
#include "support/scratch_folder.h"

namespace heddle::testing::node_shares {
namespace {

std::vector<int> cpus(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

TEST(UnitNodeShare, CpusAreDividedOnlyAmongTheRanksThatMayRunOnThem) {
  const auto threads_among = [](const std::vector<std::vector<int>>& ranks, int local_size = 4) {
    return share_of_cpus(ranks[0], ranks, local_size).threads(/*alone=*/32);
  };
  EXPECT_EQ(threads_among({cpus(0, 8), cpus(8, 8), cpus(16, 8), cpus(24, 8)}), 8) << "each bound to its own";
  EXPECT_EQ(threads_among({cpus(0, 16), cpus(16, 16), cpus(0, 16), cpus(16, 16)}), 8) << "bound to sockets";
  EXPECT_EQ(threads_among({cpus(0, 32), cpus(0, 32), cpus(0, 32), cpus(0, 32)}), 8) << "not bound";
  EXPECT_EQ(threads_among({cpus(0, 32)}), 8) << "the others are in containers of their own";
  EXPECT_EQ(threads_among({cpus(0, 1), cpus(0, 1)}, 2), 1);
  EXPECT_EQ((CpuShare{.cpus = 32, .sharers = 4, .quota = 2}).threads(32), 2);
  EXPECT_EQ((CpuShare{.cpus = 64, .sharers = 4}).threads(32), 8) << "two threads to a core";

  EXPECT_TRUE((CpuShare{.cpus = 1, .sharers = 1}).has_a_core());
  EXPECT_FALSE((CpuShare{.cpus = 2, .sharers = 3}).has_a_core());
  EXPECT_FALSE((CpuShare{.cpus = 32, .sharers = 4, .quota = 0}).has_a_core());
}

std::vector<c10::Device> gpus(int count) {
  std::vector<c10::Device> devices;
  for (const int index : cpus(0, count)) devices.emplace_back(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  return devices;
}

TEST(UnitNodeShare, ARankTakesTheGpuOfItsNumberOrTheOnlyOneThatItSees) {
  const Placement third_of_four{.rank = 2, .world_size = 4, .local_rank = 2, .local_size = 4};
  const Cluster cluster{.launcher = "torchrun"};
  EXPECT_EQ(own_device(gpus(4), third_of_four, cluster), c10::Device("cuda:2"));
  EXPECT_EQ(own_device(gpus(1), third_of_four, cluster), c10::Device("cuda:0"));
  EXPECT_TRUE(throws<UsageError>([&] { own_device(gpus(3), third_of_four, cluster); }, {"4 ranks", "3 cuda devices"}));
}

TEST(UnitNodeShare, IdleGpusAreNamedWithTheLineThatUsesThem) {
  const Placement alone_on_its_node{.world_size = 2};
  const auto notice_from = [&](const char* launcher) {
    return idle_devices_notice(gpus(8), alone_on_its_node, {.launcher = launcher}).value_or("");
  };
  EXPECT_TRUE(contains(notice_from("Slurm"), {"1 of this node's 8 cuda devices", "srun --ntasks-per-node=8"}));
  EXPECT_TRUE(contains(notice_from("RANK and WORLD_SIZE"), {"heddle run --num-nodes $WORLD_SIZE --node-rank $RANK"}));
  EXPECT_FALSE(idle_devices_notice(gpus(8), {.world_size = 8, .local_size = 8}, {.launcher = "Slurm"}));
}

TEST(UnitNodeShare, NcclsInterfaceIsTheMostSpecificChoice) {
  const ScratchFolder folder;
  const auto system = folder.path() / "system.conf";
  const auto own = folder.path() / "own.conf";
  const ScopedVariables own_file(concat("NCCL_CONF_FILE=", own.string(), " NCCL_SOCKET_IFNAME="));
  EXPECT_EQ(choose_nccl_interface(/*named_it=*/false, "eth0", system), "=eth0");
  EXPECT_EQ(choose_nccl_interface(/*named_it=*/false, "", system), "");
  std::ofstream(system) << "#NCCL_SOCKET_IFNAME=old\nNCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=^docker,lo\r\n";
  EXPECT_EQ(choose_nccl_interface(/*named_it=*/false, "eth0", system), "^docker,lo");
  std::ofstream(own) << "NCCL_SOCKET_IFNAME=ib";
  EXPECT_EQ(choose_nccl_interface(/*named_it=*/false, "eth0", system), "ib");
  EXPECT_EQ(choose_nccl_interface(/*named_it=*/true, "eth1", system), "=eth1");
  const ScopedVariables variable("NCCL_SOCKET_IFNAME=bond");
  EXPECT_EQ(choose_nccl_interface(/*named_it=*/true, "eth1", system), "bond");

  EXPECT_TRUE(interface_with("127.0.0.1").starts_with("lo"));
  EXPECT_EQ(interface_with("no address"), "");
}

}  // namespace
}  // namespace heddle::testing::node_shares
