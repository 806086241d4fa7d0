#include "launch/console.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/json.h"
#include "base/text.h"
#include "os/environment.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr const char* kVariable = "HEDDLE_INTERNAL_CONSOLE";
constexpr std::size_t kLongestText = 32768;

/// The console's descriptor, then the inodes of all three. A rank checks the inodes, because a script between
/// `heddle run` and the program may have opened other files under the same numbers.
std::vector<std::int64_t> identify(int console, int out, int errors) {
  std::vector<std::int64_t> identity = {console};
  for (const int descriptor : {console, out, errors}) {
    struct stat status = {};
    identity.push_back(fstat(descriptor, &status) == 0 ? static_cast<std::int64_t>(status.st_ino) : 0);
  }
  return identity;
}

std::optional<int> adopt_console() {
  const auto value = read_variable(kVariable);
  if (!value) return std::nullopt;
  unsetenv(kVariable);  // programs that this rank runs are not part of the job
  const auto identity = decode_json<std::vector<std::int64_t>>(*value);
  if (!identity || identity->empty()) return std::nullopt;
  const auto console = static_cast<int>(identity->front());
  if (*identity != identify(console, STDOUT_FILENO, STDERR_FILENO)) return std::nullopt;
  fcntl(console, F_SETFD, FD_CLOEXEC);
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // on a pipe, lines would be held back by the thousand
  return console;
}

[[gnu::constructor(1000)]] void adopt_console_before_any_output() { own_console(); }

/// A datagram: the kind and the rank, the text, and perhaps two descriptors.
struct Envelope {
  explicit Envelope(std::string& text) : parts{{{&head, sizeof(head)}, {text.data(), text.size()}}} {
    header.msg_iov = parts.data();
    header.msg_iovlen = parts.size();
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  std::array<int, 2> head = {};
  std::array<iovec, 2> parts;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control = {};
  msghdr header = {};
};

}  // namespace

OutputPipes::OutputPipes() {
  for (std::size_t stream = 0; stream < reading.size(); ++stream) {
    std::array<int, 2> ends = {};
    if (pipe(ends.data()) != 0) platform::throw_system_error("make a pipe for a rank's output");
    reading[stream] = keep_private(ends[0]);
    writing[stream] = keep_private(ends[1]);
  }
}

std::string OutputPipes::variable(int console) const {
  return concat(kVariable, "=", encode_json(identify(console, writing[0].get(), writing[1].get())));
}

std::array<Descriptor, 2> open_console() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends.data()) != 0) platform::throw_system_error("make a socket");
  return {keep_private(ends[0]), keep_private(ends[1])};
}

std::optional<ConsoleMessage> receive_on_console(const Descriptor& console) {
  std::string text(kLongestText, '\0');
  Envelope envelope(text);
  const ssize_t bytes = recvmsg(console.get(), &envelope.header, MSG_DONTWAIT);
  if (bytes < static_cast<ssize_t>(sizeof(envelope.head))) return std::nullopt;
  ConsoleMessage message{static_cast<ConsoleMessage::Kind>(envelope.head[0]), envelope.head[1],
                         text.substr(0, bytes - sizeof(envelope.head))};
  std::array<int, 2> pipes = {-1, -1};
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); rights && rights->cmsg_len == CMSG_LEN(sizeof(pipes))) {
    std::memcpy(pipes.data(), CMSG_DATA(rights), sizeof(pipes));
  }
  message.pipes = {keep_private(pipes[0]), keep_private(pipes[1])};
  return {std::move(message)};
}

std::optional<int> own_console() {
  static const std::optional<int> kConsole = adopt_console();
  return kConsole;
}

bool send_to_console(const ConsoleMessage& message) {
  const auto console = own_console();
  if (!console) return false;
  std::string text = message.text.substr(0, kLongestText);
  Envelope envelope(text);
  envelope.head = {static_cast<int>(message.kind), message.rank};
  const std::array<int, 2> pipes = {message.pipes[0].get(), message.pipes[1].get()};
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(pipes));
  std::memcpy(CMSG_DATA(rights), pipes.data(), sizeof(pipes));
  if (!message.pipes[0]) {
    envelope.header.msg_control = nullptr;  // macOS refuses an empty control buffer
    envelope.header.msg_controllen = 0;
  }
  return sendmsg(*console, &envelope.header, MSG_NOSIGNAL) >= 0;
}

}  // namespace heddle
