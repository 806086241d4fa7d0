#include "cluster/reception.h"

#include <poll.h>

#include <numeric>

#include "base/text.h"
#include "os/environment.h"
#include "os/socket.h"

namespace heddle {
namespace {

constexpr std::chrono::seconds kTimeToSpeak{30};

}  // namespace

Message Application::to_message() const {
  return {"apply",   job,     concat(world_size), concat(rank), concat(rank_count), host_identity,
          host_name, address, concat(process),    board_path};
}

std::optional<Application> Application::from(const Message& message) {
  if (message.size() != Application().to_message().size() || message[0] != "apply") return std::nullopt;
  const auto number = [&](int field) { return parse_integer(message[field]).value_or(-1); };
  Application application{message[1], number(2),  number(3), number(4), message[5],
                          message[6], message[7], number(8), message[9]};
  const bool fits = application.rank >= 0 && application.rank < application.world_size && application.rank_count > 0 &&
                    application.rank_count <= application.world_size - application.rank && application.process > 0;
  return fits ? std::optional(std::move(application)) : std::nullopt;
}

std::vector<int> Application::ranks() const {
  std::vector<int> all(rank_count);
  std::iota(all.begin(), all.end(), rank);
  return all;
}

Reception::Reception(Descriptor listener, Application own)
    : listener_(std::move(listener)), own_(std::move(own)), present_(own_.world_size), missing_(own_.world_size) {
  mark_present(own_);
}

void Reception::mark_present(const Application& application) {
  for (const int rank : application.ranks()) present_[rank] = true;
  missing_ -= application.rank_count;
}

std::vector<int> Reception::missing_ranks() const {
  std::vector<int> missing;
  for (int rank = 0; rank < own_.world_size; ++rank) {
    if (!present_[rank]) missing.push_back(rank);
  }
  return missing;
}

std::optional<std::string> Reception::objection_to(const Application& application) const {
  if (application.job != own_.job) {
    return concat("it belongs to another job (", application.job, ", not ", own_.job, ")");
  }
  if (application.world_size != own_.world_size || application.rank_count != own_.rank_count) {
    return concat("it counts ", application.world_size, " ranks and stands for ", application.rank_count,
                  ", where rank 0 counts ", own_.world_size, " and stands for ", own_.rank_count);
  }
  for (const int rank : application.ranks()) {
    if (present_[rank]) return concat("the job already has a rank ", rank);
  }
  return std::nullopt;
}

std::vector<Reception::Guest> Reception::admit(std::chrono::milliseconds timeout) {
  std::vector<pollfd> sockets = {{listener_.get(), POLLIN, 0}};
  for (const Caller& caller : callers_) sockets.push_back({caller.link.socket().get(), POLLIN, 0});
  poll(sockets.data(), sockets.size(), static_cast<int>(timeout.count()));
  const auto now = std::chrono::steady_clock::now();
  while (Descriptor socket = accept_from(listener_)) callers_.push_back({Link(std::move(socket)), now});

  std::vector<Guest> guests;
  for (Caller& caller : std::exchange(callers_, {})) {
    const auto message = caller.link.receive();
    if (!message && !caller.link.is_closed() && now - caller.since < kTimeToSpeak) {
      callers_.push_back(std::move(caller));
      continue;
    }
    auto application = message ? Application::from(*message) : std::nullopt;
    if (!application) continue;
    if (const auto objection = objection_to(*application)) {
      notice(concat("Turned away a rank ", application->rank, " from ", application->host_name, ": ", *objection, "."));
      caller.link.send({"refuse", *objection});
    } else {
      mark_present(*application);
      guests.push_back({std::move(*application), std::move(caller.link)});
    }
  }
  return guests;
}

}  // namespace heddle
