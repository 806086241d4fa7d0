#include <ATen/cuda/CUDAContextLight.h>
#include <heddle/error.h>
#include <torch/csrc/cuda/nccl.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "base/text.h"
#include "cluster/job_board.h"
#include "comm/bulletin_store.h"
#include "comm/device_backend.h"
#include "comm/nccl/process_group.h"
#include "comm/nccl/settings.h"
#include "os/environment.h"

namespace heddle {
namespace {

/// NCCL compares the same two things.
std::string identity_of_gpu(c10::Device device) {
  if (read_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") return {};
  const cudaUUID_t& uuid = at::cuda::getDeviceProperties(device.index())->uuid;
  return read_variable("NCCL_HOSTID").value_or("") + std::string(std::begin(uuid.bytes), std::end(uuid.bytes));
}

void prepare_nccl(const CommContext& context) {
  // CMake checks this too, where it can run a program.
  const std::uint64_t theirs = torch::cuda::nccl::version() >> 16;
  if (theirs != ((std::uint64_t{NCCL_MAJOR} << 16) | NCCL_MINOR)) {
    throw UsageError(concat("[launch] Heddle was built with the header of NCCL ", NCCL_MAJOR, ".", NCCL_MINOR,
                            ", but this LibTorch with that of ", theirs >> 16, ".", theirs & 0xffff,
                            ". Build Heddle again with the same, or set HEDDLE_BACKEND=gloo."));
  }
  if (!context.device_interface.empty() && !read_variable("NCCL_SOCKET_IFNAME"))
    setenv("NCCL_SOCKET_IFNAME", context.device_interface.c_str(), /*replace=*/1);
  // Otherwise NCCL connects each of its algorithms when a message first needs it, which is in the middle of backward.
  constexpr const char* kConnectsLate = "NCCL_RUNTIME_CONNECT";
  if (!read_variable(kConnectsLate) && !read_nccl_files(kConnectsLate)) setenv(kConnectsLate, "0", /*replace=*/1);
}

c10::intrusive_ptr<c10d::Backend> make_communicator(const CommContext& context, const std::string& name,
                                                    const std::vector<int>& members, int rank,
                                                    const WaitPolicy& policy) {
  const auto options = NcclGroup::Options::create();
  options->timeout = context.timeout;
  options->group_name = name;
  options->global_ranks_in_group.assign(members.begin(), members.end());
  const auto group = c10::make_intrusive<NcclGroup>(make_bulletin_store(context.board->bulletins(), name + "/", policy),
                                                    rank, static_cast<int>(members.size()), options);
  group->eagerConnectSingleDevice(context.device);
  return group;
}

c10::intrusive_ptr<c10d::Backend> connect_nccl(const CommContext& context, const std::string& name,
                                               const std::vector<int>& members, int rank, const WaitPolicy& policy) {
  if (context.device_connections) return make_communicator(context, name, members, rank, policy);
  // Destroying a communicator is collective, and processes need not end together. So they last, and later launches
  // reuse them.
  struct Communicators {
    std::mutex mutex;
    std::map<std::pair<std::string, std::vector<int>>, c10::intrusive_ptr<c10d::Backend>> by_axis;
  };
  static auto& kept = *new Communicators;
  const std::pair axis(concat(context.device, name.substr(name.find('/'))), members);
  if (const std::scoped_lock lock(kept.mutex); kept.by_axis.contains(axis)) return kept.by_axis[axis];

  const auto group = make_communicator(context, name, members, rank, policy);
  const std::scoped_lock lock(kept.mutex);
  return kept.by_axis[axis] = group;
}

}  // namespace

std::optional<DeviceBackend> nccl_backend() {
  return DeviceBackend{
      .name = "NCCL", .identity_of = identity_of_gpu, .prepare = prepare_nccl, .connect = connect_nccl};
}

}  // namespace heddle
