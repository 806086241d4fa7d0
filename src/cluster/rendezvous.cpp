#include "cluster/rendezvous.h"

#include <heddle/error.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>

#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"
#include "os/socket.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Peer = RendezvousServer::Peer;

constexpr auto kProgressInterval = 500ms;

void allow_descriptors(int count) {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp<rlim_t>(std::min<rlim_t>(count + 512, limit.rlim_max), limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// One process's side of the rendezvous.
///
/// Each process sends rank 0 a `JoinRequest`. Rank 0 answers "refuse", or repeats "missing" until all ranks have come
/// or it gives up with "abandon". It then sends each host's first rank "lead", with the roster, and the host's other
/// ranks "follow", with the path of their leader's board.
class RendezvousSession {
 public:
  RendezvousSession(const Cluster& cluster, int rank_count, const PortExchange& ports, Timeouts timeouts)
      : ports_(ports), timeouts_(timeouts), memory_(JobBoard::allocate(cluster.world_size)) {
    const std::string program = std::filesystem::path(platform::command_line().at(0)).filename();
    own_ = {.job = cluster.job_id.empty() ? program : concat(program, " as ", cluster.job_id),
            .world_size = cluster.world_size,
            .rank = cluster.rank,
            .rank_count = rank_count,
            // Nodes that were declared apart stay apart, even on one machine.
            .host_identity = concat(host_name(), platform::host_identity(), "/", cluster.node_rank.value_or(0)),
            .host_name = host_name(),
            .address = "127.0.0.1",
            .process = getpid(),
            .board_path = memory_->path()};
    endpoint_ = {cluster.address, cluster.port};
    if (cluster.is_one_host()) {
      endpoint_ = {concat("heddle-", std::hex, fingerprint(concat(getuid(), own_.job, endpoint_.text()))), 0, true};
    }
  }

  RendezvousResult run_as_server() {
    allow_descriptors(own_.world_size);
    auto server = std::make_unique<RendezvousServer>(open_listener(), own_);
    std::vector<Peer> peers = gather(*server);
    std::ranges::sort(peers, {}, [](const Peer& peer) { return peer.request.rank; });

    Roster roster;
    std::map<std::string, int> host_numbers;
    std::vector<std::vector<const JoinRequest*>> members_by_host;
    const auto enrol = [&](const JoinRequest& request) {
      const auto [host, is_new] = host_numbers.emplace(request.host_identity, host_numbers.size());
      if (is_new) members_by_host.emplace_back();
      if (is_new) roster.host_names.push_back(request.host_name);
      members_by_host[host->second].push_back(&request);
      roster.host_of.insert(roster.host_of.end(), request.rank_count, host->second);
    };
    enrol(own_);
    for (const Peer& peer : peers) enrol(peer.request);

    const std::string host_of = encode_json(roster.host_of);
    const auto assignment_for = [&](int host, const std::string& address) {
      std::vector<pid_t> processes;
      processes.reserve(members_by_host[host].size());
      for (const JoinRequest* member : members_by_host[host]) processes.push_back(member->process);
      Message assignment = {"lead", address, host_of, encode_json(processes)};
      assignment.insert(assignment.end(), roster.host_names.begin(), roster.host_names.end());
      return assignment;
    };
    RendezvousResult rendezvous{.board = nullptr, .server = std::move(server)};
    for (Peer& peer : peers) {
      const int host = roster.host_of[peer.request.rank];
      const JoinRequest& leader = *members_by_host[host].front();
      if (&leader != &peer.request) {
        peer.link.send({"follow", concat(leader.rank), concat(leader.process), leader.board_path});
        continue;
      }
      own_.address = own_end_of(peer.link.socket()).host;  // the one that other hosts are known to reach
      peer.link.send(assignment_for(host, leader.address));
      rendezvous.contacts.push_back({leader.rank, std::move(peer.link)});
    }
    rendezvous.board = lead(assignment_for(0, own_.address));
    return rendezvous;
  }

  RendezvousResult run_as_client() {
    for (auto pause = 10ms;; pause = std::min(2 * pause, 200ms)) {
      std::string problem = "it has not published its port";
      if (auto link = call_rank_zero(problem)) {
        if (const auto assignment = await_assignment(*link)) {
          if (assignment->at(0) == "follow") return {follow(*assignment)};
          RendezvousResult rendezvous{lead(*assignment)};
          rendezvous.contacts.push_back({0, std::move(*link)});
          return rendezvous;
        }
        problem = "the connection was closed";
      }
      keep_waiting_for(concat("rank 0 (", problem, ")"), /*warns=*/true);
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  [[noreturn]] void fail(const std::string& reason) const {
    throw CommunicationError(concat("[launch] rank ", own_.rank, " cannot complete the rendezvous at ",
                                    endpoint_.text(), ": ", reason, "."));
  }

  [[nodiscard]] std::string overdue(const std::string& missing) const {
    return concat(missing, " did not come within ", timeouts_.timeout.count(), " s (the timeout option)");
  }

  void keep_waiting_for(const std::string& missing, bool warns) {
    const auto waited = Clock::now() - start_;
    if (waited > timeouts_.timeout) fail(overdue(missing));
    if (warns && timeouts_.watchdog > 0s && waited > timeouts_.watchdog && !std::exchange(warned_, true)) {
      notice(concat("rank ", own_.rank, " is still waiting at ", endpoint_.text(), " for ", missing, ", for up to ",
                    timeouts_.timeout.count(), " s (the timeout option)."));
    }
  }

  [[nodiscard]] bool exceeds_silence_limit(Clock::duration silence) const {
    return silence > (timeouts_.watchdog > 0s ? timeouts_.watchdog : timeouts_.timeout);
  }

  Descriptor open_listener() {
    if (ports_.publish) endpoint_.port = 0;
    Descriptor listener;
    try {
      listener = listen_at(endpoint_);
    } catch (const std::system_error& error) {
      fail(concat("it cannot listen there: ", error.code().message(), ". Choose another ",
                  endpoint_.is_local ? "HEDDLE_JOB_ID" : "port with --main-port or MASTER_PORT"));
    }
    if (ports_.publish) ports_.publish(endpoint_.port = own_end_of(listener).port);
    return listener;
  }

  std::vector<Peer> gather(RendezvousServer& server) {
    std::vector<Peer> peers;
    const auto abandon = [&](const std::string& reason) {
      for (Peer& peer : peers) peer.link.send({"abandon", reason});
      fail(reason);
    };
    for (auto next_progress = Clock::now(); !server.is_complete();) {
      for (Peer& peer : server.admit(100ms)) peers.push_back(std::move(peer));
      if (Clock::now() < next_progress || server.is_complete()) continue;
      next_progress = Clock::now() + kProgressInterval;
      const std::string missing = name_ranks(server.missing_ranks());
      if (Clock::now() - start_ > timeouts_.timeout) abandon(overdue(missing));
      for (auto& [request, link] : peers) {
        if (link.receive() || link.is_closed()) {
          abandon(concat("rank ", request.rank, " on ", request.host_name, " died or gave up while ", missing,
                         " had yet to come"));
        }
        link.send({"missing", missing});
      }
      keep_waiting_for(missing, /*warns=*/true);
    }
    return peers;
  }

  std::optional<Link> call_rank_zero(std::string& problem) {
    if (ports_.look_up) {
      const auto port = ports_.look_up();
      if (!port) return std::nullopt;
      endpoint_.port = *port;
    }
    try {
      Link link(connect_to(endpoint_));
      own_.address = own_end_of(link.socket()).host;
      link.send(own_.to_message());
      return link;
    } catch (const std::runtime_error& error) {
      problem = error.what();
      return std::nullopt;
    }
  }

  /// Empty if it is worth calling again: an earlier attempt's rank 0 may just have been ending.
  std::optional<Message> await_assignment(Link& link) {
    std::optional<std::string> missing;
    for (Clock::duration silence = 0s; !exceeds_silence_limit(silence); silence += 100ms) {
      while (auto message = link.receive()) {
        const std::string& kind = message->at(0);
        if (kind == "lead" || kind == "follow") return message;
        if (kind == "refuse") fail("it was turned away, because " + message->at(1) + ". Give each job its own port");
        if (kind == "abandon") fail(message->at(1));
        if (kind != "missing") return std::nullopt;  // TCP may connect a socket to itself if nobody listens
        missing = message->at(1);
        silence = 0s;
      }
      if (link.is_foreign()) fail("some other kind of program answers there. Choose another port");
      if (link.is_closed() && missing) fail(concat("rank 0 died while ", *missing, " had yet to come"));
      if (link.is_closed()) return std::nullopt;
      if (missing) keep_waiting_for(*missing, /*warns=*/false);
      pollfd readable{link.socket().get(), POLLIN, 0};
      poll(&readable, 1, 100);
    }
    fail(missing ? "rank 0 is stopped or cut off"
                 : "the port is open but silent, so rank 0 is stopped or some other program has the port");
  }

  std::unique_ptr<JobBoard> lead(const Message& assignment) {
    const auto numbers_in = [&](std::size_t field) {
      auto numbers = decode_json<std::vector<int>>(assignment.at(field));
      if (!numbers) fail("rank 0 sent a roster that this rank cannot read");
      return *std::move(numbers);
    };
    const std::vector<pid_t> processes = numbers_in(3);
    const Roster roster{numbers_in(2), {assignment.begin() + 4, assignment.end()}, assignment[1]};
    if (std::ssize(roster.host_of) != own_.world_size) fail("rank 0 sent a roster of another size");
    auto board = std::make_unique<JobBoard>(std::move(memory_), own_.rank, roster, timeouts_.watchdog);
    for (std::size_t i = 0; i < processes.size(); ++i) board->set_process(board->local_ranks().at(i), processes[i]);
    return board;
  }

  [[nodiscard]] std::unique_ptr<JobBoard> follow(const Message& assignment) const {
    const std::string leader = "rank " + assignment.at(1);
    std::unique_ptr<SharedMemory> memory;
    try {
      memory = SharedMemory::open(assignment.at(3));
    } catch (const Error& error) {
      fail(concat(leader, " has died, or its memory is closed to this rank (", error.what(), ")"));
    }
    for (Clock::duration waited = 0s; !JobBoard::is_filled_in(*memory); waited += 2ms) {
      if (platform::state_of_process(std::stoi(assignment[2])) == platform::ProcessState::kDead) fail(leader + " died");
      if (exceeds_silence_limit(waited)) fail(leader + " is stopped");
      std::this_thread::sleep_for(2ms);
    }
    return std::make_unique<JobBoard>(std::move(memory), own_.rank);
  }

  const PortExchange& ports_;
  Timeouts timeouts_;
  std::unique_ptr<SharedMemory> memory_;
  JoinRequest own_;
  Endpoint endpoint_;
  Clock::time_point start_ = Clock::now();
  bool warned_ = false;
};

}  // namespace

RendezvousResult meet(const Cluster& cluster, int rank_count, const PortExchange& ports, Timeouts timeouts) {
  RendezvousSession session(cluster, rank_count, ports, timeouts);
  return cluster.rank == 0 ? session.run_as_server() : session.run_as_client();
}

}  // namespace heddle
