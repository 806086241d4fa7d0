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

/// Listens on the address if it is a number that this machine has, and on all for a name, which other machines may
/// resolve differently. Throws a `std::system_error`.
Descriptor listen_at(const Endpoint& endpoint);
/// None if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);
/// Tries once, for a few seconds at most. Throws a `std::runtime_error` that gives the reason.
Descriptor connect_to(const Endpoint& endpoint);

/// This end of a socket, in numbers. Loopback for a local one.
Endpoint own_end_of(const Descriptor& socket);

std::string host_name();
/// Those that are up and have an address.
std::vector<std::string> network_interfaces();

}  // namespace heddle
