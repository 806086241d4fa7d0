#include "os/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <set>

#include "base/text.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr int kConnectMilliseconds = 3000;

struct SocketAddress {
  sockaddr_storage storage = {};
  socklen_t length = sizeof(sockaddr_storage);

  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

/// Empty on failure, with its reason in `problem`.
std::vector<SocketAddress> resolve(const Endpoint& endpoint, int flags, std::string& problem) {
  std::vector<SocketAddress> addresses;
  if (endpoint.is_local) {
    SocketAddress& address = addresses.emplace_back();
    address.length = platform::local_socket_address(endpoint.host, reinterpret_cast<sockaddr_un&>(address.storage));
    return addresses;
  }
  addrinfo hints = {};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found)) {
    problem = gai_strerror(error);
    return addresses;
  }
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    SocketAddress& address = addresses.emplace_back();
    address.length = each->ai_addrlen;
    std::memcpy(&address.storage, each->ai_addr, each->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

Descriptor open_socket(const SocketAddress& address) {
  return keep_private(socket(address.storage.ss_family, SOCK_STREAM, 0), O_NONBLOCK);
}

bool is_another_users(const Descriptor& socket) {
  const auto peer = platform::peer_of_local_socket(socket.get());
  return peer && peer->user != geteuid();
}

/// Returns 0 once connected, or an `errno` value.
int finish_connecting(const Descriptor& socket) {
  pollfd writable{socket.get(), POLLOUT, 0};
  if (poll(&writable, 1, kConnectMilliseconds) <= 0) return ETIMEDOUT;
  int error = 0;
  socklen_t length = sizeof(error);
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  return error;
}

/// Each numeric address of an interface that is up, after that interface's name.
std::vector<std::pair<std::string, std::string>> interface_addresses() {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) platform::throw_system_error("list the network interfaces");
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((each->ifa_flags & IFF_UP) == 0 || (family != AF_INET && family != AF_INET6)) continue;
    std::array<char, NI_MAXHOST> number = {};
    getnameinfo(each->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6), number.data(),
                number.size(), nullptr, 0, NI_NUMERICHOST);
    found.emplace_back(each->ifa_name, number.data());
  }
  freeifaddrs(all);
  return found;
}

}  // namespace

std::string Endpoint::text() const {
  if (is_local) return "the local socket " + host;
  return host.find(':') == std::string::npos ? concat(host, ":", port) : concat("[", host, "]:", port);
}

Descriptor listen_at(const Endpoint& endpoint) {
  int error = EADDRNOTAVAIL;
  for (const std::string& host :
       {endpoint.host == "localhost" ? "127.0.0.1" : endpoint.host, std::string("::"), std::string("0.0.0.0")}) {
    std::string not_a_number;
    for (SocketAddress& address : resolve({host, endpoint.port, endpoint.is_local}, AI_NUMERICHOST, not_a_number)) {
      Descriptor socket = open_socket(address);
      if (socket) {
        set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // a restart must not wait for old connections to lapse
        if (host == "::") set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        if (bind(socket.get(), address.get(), address.length) == 0 && listen(socket.get(), SOMAXCONN) == 0)
          return socket;
      }
      error = errno;
    }
    if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) break;
  }
  throw std::system_error(error, std::generic_category());
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor socket = keep_private(accept(listener.get(), nullptr, nullptr), O_NONBLOCK);
  if (!socket || is_another_users(socket)) return {};
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

Descriptor connect_to(const Endpoint& endpoint) {
  std::string problem;
  for (SocketAddress& address : resolve(endpoint, 0, problem)) {
    Descriptor socket = open_socket(address);
    int error = socket && connect(socket.get(), address.get(), address.length) == 0 ? 0 : errno;
    if (error == EINPROGRESS) error = finish_connecting(socket);
    if (error == 0 && is_another_users(socket)) error = EACCES;
    if (error == 0) {
      set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      return socket;
    }
    problem = std::generic_category().message(error);
  }
  throw std::runtime_error(problem);
}

Endpoint own_end_of(const Descriptor& socket) {
  SocketAddress address;
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  if (getsockname(socket.get(), address.get(), &address.length) != 0 || address.storage.ss_family == AF_UNIX ||
      getnameinfo(address.get(), address.length, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {"127.0.0.1"};
  }
  std::string_view number = host.data();
  constexpr std::string_view kIpv4InIpv6 = "::ffff:";
  if (number.starts_with(kIpv4InIpv6)) number.remove_prefix(kIpv4InIpv6.size());
  return {std::string(number), std::stoi(port.data())};
}

std::string host_name() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> network_interfaces() {
  std::set<std::string> names;
  for (const auto& [name, address] : interface_addresses()) names.insert(name);
  return {names.begin(), names.end()};
}

std::string interface_with(const std::string& address) {
  for (const auto& [name, own] : interface_addresses()) {
    if (own == address) return name;
  }
  return {};
}

}  // namespace heddle
