#include <cstdlib>
#include <map>

#include "base/text.h"
#include "cluster/job_board.h"
#include "comm/bulletin_store.h"
#include "comm/device_backend.h"
#include "comm/nccl/process_group.h"

namespace heddle {

ConnectDevices nccl_backend() {
  return [](const CommContext& context, const std::string& name, const std::vector<int>& members, int rank,
            const WaitPolicy& policy) -> c10::intrusive_ptr<c10d::Backend> {
    // Destroying a communicator is collective, and ranks need not end together. So they last, and later launches reuse
    // them.
    static auto& communicators =
        *new std::map<std::pair<std::string, std::vector<int>>, c10::intrusive_ptr<c10d::Backend>>;
    auto& communicator = communicators[{concat(context.device, name.substr(name.find('/'))), members}];
    if (communicator) return communicator;

    if (!context.network_interface.empty()) setenv("NCCL_SOCKET_IFNAME", ("=" + context.network_interface).c_str(), 0);
    // NCCL's ranks find each other over sockets, even on one host.
    if (context.board->hosts() == 1) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    const auto options = NcclGroup::Options::create();
    options->timeout = context.timeout;
    options->group_name = name;
    options->global_ranks_in_group.assign(members.begin(), members.end());
    const auto group =
        c10::make_intrusive<NcclGroup>(make_bulletin_store(context.board->bulletins(), name + "/", policy), rank,
                                       static_cast<int>(members.size()), options);
    bind(*group, context.device);
    return communicator = group;
  };
}

}  // namespace heddle
