#include "cluster/relay.h"

#include <algorithm>
#include <thread>

#include "base/text.h"
#include "cluster/waits.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;
using platform::ProcessState;

constexpr auto kHeartbeatInterval = 200ms;
constexpr auto kJustHeard = 700ms;

}  // namespace

Relay::Relay(JobBoard& board, std::vector<RendezvousResult::Contact> contacts, std::unique_ptr<RendezvousServer> server)
    : board_(board), server_(std::move(server)), told_(board.local_ranks().size()) {
  for (auto& [rank, link] : contacts) peers_.push_back({rank, std::move(link)});
}

void Relay::tell_all(const Message& message, const Peer* except) {
  for (Peer& peer : peers_) {
    if (&peer != except) peer.link.send(message);
  }
}

void Relay::send_news() {
  while (const auto bulletin = board_.bulletins().next(bulletin_cursor_)) {
    if (bulletin->reach == Bulletins::Reach::kThisHost) continue;
    tell_all({"bulletin", std::string(bulletin->key), std::string(bulletin->value)});
  }
  for (std::size_t i = 0; i < told_.size(); ++i) {
    const int rank = board_.local_ranks()[i];
    const std::uint32_t revision = board_.revision_of(rank);
    if (std::exchange(told_[i].revision, revision) != revision) {
      const Wait wait = board_.wait_of(rank);
      tell_all({"status", concat(rank), concat(static_cast<int>(board_.state_of(rank))), concat(wait.group),
                concat(wait.group_size), concat(wait.blocked), wait.call, concat(wait.rounds), concat(wait.transfers)});
    }
    if (board_.exit_status(rank) == 0 && !std::exchange(told_[i].left, true)) tell_all({"left", concat(rank)});
  }
  if (const auto failure = board_.failure(); failure && !std::exchange(told_failure_, true)) {
    tell_all({"failure", concat(failure->exit_status), failure->text});
    server_.reset();  // whoever calls now is the job's next attempt
  }
}

void Relay::take_in(const Message& message, Peer& from) {
  const std::string& kind = message.at(0);
  const auto number = [&](int field) { return std::stoi(message.at(field)); };
  const auto rank = [&] { return std::clamp(number(1), 0, board_.ranks() - 1); };
  if (kind == "heartbeat") {
    from.has_debugger = number(1) != 0;
    return;
  }
  if (kind == "failure") {
    board_.report({number(1), message.at(2)});
    return;  // passed on as this host's own news
  }
  if (kind == "bulletin") board_.bulletins().post(message.at(1), message.at(2), Bulletins::Reach::kThisHost);
  if (kind == "left") board_.leave(rank(), 0);
  if (kind == "status") {
    board_.set_state(rank(), static_cast<ProcessState>(number(2)));
    board_.post_wait(rank(), {std::stoull(message.at(3)), number(4), number(5) != 0, message.at(6),
                              std::stoull(message.at(7)), std::stoull(message.at(8))});
  }
  tell_all(message, &from);
}

void Relay::judge(const Peer& peer) {
  const std::chrono::milliseconds limit = board_.watchdog();
  if (peer.link.is_closed()) {
    // A leader stays until every rank has left.
    if (board_.failure() || board_.ranks_still_running().empty()) return;
    // A stopped leader is ended by its own host, whose count of the time may be a little ahead of this one.
    const bool was_stopped =
        limit > 0s && !peer.has_debugger && peer.silence > std::max(kJustHeard, (limit * 19 / 20) - kJustHeard);
    if (was_stopped) return report_silence(peer);
    board_.report({1, board_.name_of(peer.rank) + " died: it crashed or was killed"});
    return;
  }
  if (peer.silence <= kJustHeard) return;
  if (peer.has_debugger) return board_.set_state(peer.rank, ProcessState::kHeldByDebugger);
  board_.set_state(peer.rank, ProcessState::kStopped);
  if (limit > 0s && peer.silence >= limit && !board_.failure()) report_silence(peer);
}

void Relay::report_silence(const Peer& peer) {
  board_.report(
      {1, concat(board_.name_of(peer.rank), " has been silent for ", board_.watchdog().count(),
                 " s (the watchdog option): it is stopped, or its host is down or cut off.", list_waits(board_))});
}

void Relay::exchange(std::chrono::milliseconds elapsed) {
  for (Peer& peer : peers_) {
    peer.silence += elapsed;
    while (const auto message = peer.link.receive()) {
      if (std::exchange(peer.silence, 0ms) > kJustHeard) board_.set_state(peer.rank, ProcessState::kRunning);
      take_in(*message, peer);
    }
    judge(peer);
  }
  send_news();
  std::erase_if(peers_, [](const Peer& peer) { return peer.link.is_closed(); });
  until_heartbeat_ -= elapsed;
  if (until_heartbeat_ > 0ms) return;
  until_heartbeat_ = kHeartbeatInterval;
  if (!peers_.empty()) tell_all({"heartbeat", concat(platform::has_debugger())});
  if (server_) server_->admit(0ms);
}

bool Relay::is_up_to_date() const {
  return std::ranges::all_of(peers_, [](const Peer& peer) { return peer.silence <= kJustHeard; });
}

void Relay::close() {
  server_.reset();
  send_news();
  // Closing a socket with unread input resets it, and the last news could be lost.
  for (auto waited = 0ms; !peers_.empty() && waited < 1s; waited += 5ms) {
    for (Peer& peer : peers_) {
      while (peer.link.receive()) {
      }
      if (!peer.link.has_unsent()) peer.link.finish_sending();
    }
    std::erase_if(peers_, [](const Peer& peer) { return peer.link.is_closed() || peer.silence > kJustHeard; });
    std::this_thread::sleep_for(5ms);
  }
  peers_.clear();
}

}  // namespace heddle
