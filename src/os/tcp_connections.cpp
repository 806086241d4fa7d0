#include "os/tcp_connections.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>

#include "os/environment.h"

namespace heddle {

std::set<int> tcp_connections() {
  std::set<int> connections;
  std::error_code unlisted;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/fd", unlisted)) {
    const int descriptor = parse_integer(entry.path().filename().string()).value_or(-1);
    if (!peer_address_of(descriptor).empty()) connections.insert(descriptor);
  }
  return connections;
}

std::string peer_address_of(int descriptor) {
  sockaddr_storage peer = {};
  socklen_t length = sizeof(peer);
  auto* address = reinterpret_cast<sockaddr*>(&peer);
  if (getpeername(descriptor, address, &length) != 0 || peer.ss_family == AF_UNIX) return {};
  std::array<char, NI_MAXHOST> digits = {};
  getnameinfo(address, length, digits.data(), digits.size(), nullptr, 0, NI_NUMERICHOST);
  return digits.data();
}

}  // namespace heddle
