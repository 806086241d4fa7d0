#pragma once

#include <filesystem>
#include <string>

namespace heddle {

/// The value that NCCL_SOCKET_IFNAME should have: that variable's own, else `usual` if the program `named_it`, else
/// that in NCCL's files, else `usual`. Empty if that is too.
std::string choose_nccl_interface(bool named_it, const std::string& usual,
                                  const std::filesystem::path& system_file = "/etc/nccl.conf");

}  // namespace heddle
