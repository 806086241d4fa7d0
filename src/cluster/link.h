#pragma once

#include <optional>
#include <string>
#include <vector>

#include "os/descriptor.h"

namespace heddle {

/// The first string is the message's kind, and the others are its fields. They may hold any bytes.
using Message = std::vector<std::string>;

/// Carries the few small messages by which hosts meet and watch each other. No call ever waits, as a c10d store's
/// does when the other side is stopped or cut off, which is just when these matter.
class Link {
 public:
  explicit Link(Descriptor socket) : socket_(std::move(socket)) {}

  /// What the socket does not take now is sent by later calls of `receive`.
  void send(const Message& message);
  [[nodiscard]] std::optional<Message> receive();
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty() && !closed_; }
  /// Tells the other side that nothing more will come.
  void finish_sending();

  /// Nothing is left to receive, or ever will be.
  [[nodiscard]] bool is_closed() const { return closed_; }
  /// It was closed because the other side is some other kind of program.
  [[nodiscard]] bool is_foreign() const { return foreign_; }
  [[nodiscard]] const Descriptor& socket() const { return socket_; }

 private:
  void flush();
  std::optional<Message> take_message();

  Descriptor socket_;
  std::string unsent_;
  std::string received_;
  bool closed_ = false;
  bool foreign_ = false;
};

}  // namespace heddle
