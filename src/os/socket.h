#pragma once

#include <string>
#include <system_error>
#include <vector>

#include "os/descriptor.h"

/// Stream sockets that never block.
namespace heddle {

struct Endpoint {
  std::string host;
  /// 0 lets the system pick one.
  int port = 0;
  /// `host` is the name of a socket for this user on this machine, which takes no port.
  bool is_local = false;

  [[nodiscard]] std::string text() const;
};

/// Listens on `endpoint.host` if that is one of this machine's IP addresses. For a host name it listens on all
/// interfaces, because other machines may resolve the name differently. Throws a `std::system_error`.
Descriptor listen_at(const Endpoint& endpoint);
/// Returns an empty descriptor if no connection is waiting.
Descriptor accept_from(const Descriptor& listener);
/// Tries once, for a few seconds at most. Throws a `std::runtime_error` that gives the reason.
Descriptor connect_to(const Endpoint& endpoint);

/// The numeric address and port of this end of a socket. A Unix socket gives the loopback address.
Endpoint own_end_of(const Descriptor& socket);

std::string host_name();
/// The names of the interfaces that are up and have an IP address.
std::vector<std::string> network_interfaces();
/// The one of them that has a numeric address. Empty if none has.
std::string interface_with(const std::string& address);

}  // namespace heddle
