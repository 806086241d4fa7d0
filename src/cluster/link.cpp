#include "cluster/link.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <string_view>

#include "base/json.h"

namespace heddle {
namespace {

// A message is a line: this mark, which tells Heddle from other programs, and a JSON array of strings.
constexpr std::string_view kMark = "heddle/2";
constexpr std::size_t kLargestMessage = std::size_t{16} << 20;

}  // namespace

void Link::send(const Message& message) {
  if (closed_) return;
  unsent_.append(kMark).append(encode_json(message)).push_back('\n');
  flush();
}

void Link::flush() {
  if (unsent_.empty()) return;
  // Errors are left to `receive`, which first delivers whatever the other side sent before it closed.
  const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, sent);
}

void Link::finish_sending() { shutdown(socket_.get(), SHUT_WR); }

std::optional<Message> Link::take_message() {
  const std::string_view text = received_;
  foreign_ = !kMark.starts_with(text.substr(0, kMark.size())) || text.size() > kLargestMessage;
  const std::size_t end = text.find('\n');
  if (foreign_ || end == std::string_view::npos) return std::nullopt;
  std::optional<Message> message = decode_json<Message>(text.substr(kMark.size(), end - kMark.size()));
  received_.erase(0, end + 1);
  foreign_ = !message || message->empty();
  if (foreign_) message.reset();
  return message;
}

std::optional<Message> Link::receive() {
  flush();
  while (!closed_) {
    if (auto message = take_message()) return message;
    std::array<char, 16384> buffer;
    const ssize_t count = foreign_ ? 0 : recv(socket_.get(), buffer.data(), buffer.size(), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    closed_ = count <= 0;
    if (!closed_) received_.append(buffer.data(), count);
  }
  return std::nullopt;
}

}  // namespace heddle
