#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace heddle {

inline constexpr const char* kNcclSystemFile = "/etc/nccl.conf";

/// What the user's or the system's nccl.conf gives a variable. The environment wins over those files, so Heddle must
/// look before it sets a default there.
std::optional<std::string> read_nccl_files(const std::string& variable,
                                           const std::filesystem::path& system_file = kNcclSystemFile);

/// The value that NCCL_SOCKET_IFNAME should have: that variable's own, else `usual` if the program `named_it`, else
/// that in NCCL's files, else `usual`. Empty if that is too.
std::string choose_nccl_interface(bool named_it, const std::string& usual,
                                  const std::filesystem::path& system_file = kNcclSystemFile);

}  // namespace heddle
