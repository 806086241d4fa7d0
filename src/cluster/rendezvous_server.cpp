#include "cluster/rendezvous_server.h"

#include <poll.h>

#include <numeric>

#include "base/text.h"
#include "os/environment.h"
#include "os/socket.h"

namespace heddle {
namespace {

constexpr std::chrono::seconds kRequestTimeout{30};

}  // namespace

Message JoinRequest::to_message() const {
  return {"apply",   job,     concat(world_size), concat(rank), concat(rank_count), host_identity,
          host_name, address, concat(process),    board_path};
}

std::optional<JoinRequest> JoinRequest::from(const Message& message) {
  if (message.size() != JoinRequest().to_message().size() || message[0] != "apply") return std::nullopt;
  const auto number = [&](int field) { return parse_integer(message[field]).value_or(-1); };
  JoinRequest request{message[1], number(2),  number(3), number(4), message[5],
                      message[6], message[7], number(8), message[9]};
  const bool fits = request.rank >= 0 && request.rank < request.world_size && request.rank_count > 0 &&
                    request.rank_count <= request.world_size - request.rank && request.process > 0;
  return fits ? std::optional(std::move(request)) : std::nullopt;
}

std::vector<int> JoinRequest::ranks() const {
  std::vector<int> all(rank_count);
  std::iota(all.begin(), all.end(), rank);
  return all;
}

RendezvousServer::RendezvousServer(Descriptor listener, JoinRequest own)
    : listener_(std::move(listener)), own_(std::move(own)), present_(own_.world_size), missing_(own_.world_size) {
  mark_present(own_);
}

void RendezvousServer::mark_present(const JoinRequest& request) {
  for (const int rank : request.ranks()) present_[rank] = true;
  missing_ -= request.rank_count;
}

std::vector<int> RendezvousServer::missing_ranks() const {
  std::vector<int> missing;
  for (int rank = 0; rank < own_.world_size; ++rank) {
    if (!present_[rank]) missing.push_back(rank);
  }
  return missing;
}

std::optional<std::string> RendezvousServer::reason_to_refuse(const JoinRequest& request) const {
  if (request.job != own_.job) {
    return concat("it belongs to another job (", request.job, ", not ", own_.job, ")");
  }
  if (request.world_size != own_.world_size || request.rank_count != own_.rank_count) {
    return concat("it counts ", request.world_size, " ranks and stands for ", request.rank_count,
                  ", where rank 0 counts ", own_.world_size, " and stands for ", own_.rank_count);
  }
  for (const int rank : request.ranks()) {
    if (present_[rank]) return concat("the job already has a rank ", rank);
  }
  return std::nullopt;
}

std::vector<RendezvousServer::Peer> RendezvousServer::admit(std::chrono::milliseconds timeout) {
  std::vector<pollfd> sockets = {{listener_.get(), POLLIN, 0}};
  for (const Connection& connection : connections_) sockets.push_back({connection.link.socket().get(), POLLIN, 0});
  poll(sockets.data(), sockets.size(), static_cast<int>(timeout.count()));
  const auto now = std::chrono::steady_clock::now();
  while (Descriptor socket = accept_from(listener_)) connections_.push_back({Link(std::move(socket)), now});

  std::vector<Peer> peers;
  for (Connection& connection : std::exchange(connections_, {})) {
    const auto message = connection.link.receive();
    if (!message && !connection.link.is_closed() && now - connection.since < kRequestTimeout) {
      connections_.push_back(std::move(connection));
      continue;
    }
    auto request = message ? JoinRequest::from(*message) : std::nullopt;
    if (!request) continue;
    if (const auto reason = reason_to_refuse(*request)) {
      notice(concat("Turned away a rank ", request->rank, " from ", request->host_name, ": ", *reason, "."));
      connection.link.send({"refuse", *reason});
    } else {
      mark_present(*request);
      peers.push_back({std::move(*request), std::move(connection.link)});
    }
  }
  return peers;
}

}  // namespace heddle
