#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "cluster/job_board.h"
#include "cluster/rendezvous.h"

namespace heddle {

/// Run by each host's leader. It keeps the hosts' boards alike, by way of rank 0, and reports a leader that has died
/// or fallen silent.
class Relay {
 public:
  Relay(JobBoard& board, std::vector<RendezvousResult::Contact> contacts, std::unique_ptr<RendezvousServer> server);

  /// Sends and takes in the news, without waiting. `elapsed` is how long this process has run since the last call.
  void exchange(std::chrono::milliseconds elapsed);
  /// Whether every host has just been heard from, so that the board can be trusted.
  [[nodiscard]] bool is_up_to_date() const;
  /// Sends the last news and hangs up, within a second.
  void close();

 private:
  struct Peer {
    int rank;
    Link link;
    std::chrono::milliseconds silence{};
    bool has_debugger = false;
  };
  struct Told {
    std::uint32_t revision = 0;
    bool left = false;
  };

  void tell_all(const Message& message, const Peer* except = nullptr);
  void send_news();
  void take_in(const Message& message, Peer& from);
  void judge(const Peer& peer);
  void report_silence(const Peer& peer);

  JobBoard& board_;
  std::vector<Peer> peers_;
  std::unique_ptr<RendezvousServer> server_;
  std::vector<Told> told_;  // by local rank
  bool told_failure_ = false;
  std::size_t bulletin_cursor_ = 0;
  std::chrono::milliseconds until_heartbeat_{};
};

}  // namespace heddle
