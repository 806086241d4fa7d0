#include "comm/backend_choice.h"

#include <algorithm>
#include <map>

#include "cluster/job_board.h"
#include "comm/bulletin_store.h"
#include "comm/cross_host_backend.h"
#include "comm/shm_backend.h"

namespace heddle {
namespace {

/// Joins `neighbours`, which are ranks of the group, through memory that the first of them makes.
c10::intrusive_ptr<c10d::Backend> connect_host(JobBoard& board, const std::string& key,
                                               const std::vector<int>& neighbours, int rank, const WaitPolicy& policy) {
  const int size = static_cast<int>(neighbours.size());
  const int local_rank = static_cast<int>(std::ranges::find(neighbours, rank) - neighbours.begin());
  Bulletins& bulletins = board.bulletins();
  std::shared_ptr<SharedMemory> memory;
  if (ThreadMemory* among_threads = board.thread_memory()) {
    memory = among_threads->find_or_make(key, ShmChannel::bytes_needed(size));
  } else if (local_rank == 0) {
    memory = SharedMemory::create(ShmChannel::bytes_needed(size));
    bulletins.post(key, memory->path(), Bulletins::Reach::kThisHost);
  } else {
    memory = SharedMemory::open(await_bulletin(bulletins, key, policy, neighbours[0]));
  }
  const auto check = [neighbours, check = policy.check](std::optional<int> late, std::chrono::milliseconds waited) {
    check(late ? std::optional(neighbours[*late]) : late, waited);
  };
  auto backend = make_shm_backend(std::move(memory), local_rank, size, {policy.may_spin, check});
  backend->barrier();  // the memory can be found only while its maker holds it
  return backend;
}

}  // namespace

Backends connect_backends(const CommContext& context, const std::string& name, const std::vector<int>& members,
                          int rank, const WaitPolicy& policy) {
  JobBoard& board = *context.board;
  HostLinks links{.rank = rank, .ranks_by_host = {}, .own_host = 0, .local = {}, .network = {}};
  std::map<int, int> index_of_host;
  for (int member = 0; member < std::ssize(members); ++member) {
    // Under Gloo alone, each rank is a host to itself.
    const int host = context.host_backend == HostBackend::kGloo ? member : board.host_of(members[member]);
    const auto [entry, is_new] = index_of_host.emplace(host, index_of_host.size());
    if (is_new) links.ranks_by_host.emplace_back();
    links.ranks_by_host[entry->second].push_back(member);
    if (member == rank) links.own_host = entry->second;
  }

  const std::vector<int>& neighbours = links.ranks_by_host[links.own_host];
  if (neighbours.size() > 1) links.local = connect_host(board, name + "/memory", neighbours, rank, policy);
  const int hosts = static_cast<int>(links.ranks_by_host.size());
  if (hosts == 1) return {links.local, links.local};

  if (rank == neighbours[0]) {
    const GlooNetwork::Route route{context.network_interface, board.address()};
    links.network = std::make_shared<GlooNetwork>(make_bulletin_store(board.bulletins(), name + "/gloo/", policy),
                                                  links.own_host, hosts, route, context.timeout, policy);
  }
  return {make_cross_host_backend(links, std::nullopt), make_cross_host_backend(links, context.gradient_dtype)};
}

}  // namespace heddle
