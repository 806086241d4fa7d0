#pragma once

#include <set>
#include <string>

namespace heddle {

/// The descriptors of all this process's connected TCP sockets.
std::set<int> tcp_connections();

/// In digits; empty if `descriptor` is not one of them.
std::string peer_address_of(int descriptor);

}  // namespace heddle
