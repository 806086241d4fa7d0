#include "comm/nccl/interface.h"

#include <fstream>

#include "os/environment.h"

namespace heddle {
namespace {

/// NCCL takes the first line that sets it.
std::optional<std::string> interface_in(const std::filesystem::path& path) {
  constexpr std::string_view kStart = "NCCL_SOCKET_IFNAME=";
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (line.starts_with(kStart)) return line.substr(kStart.size());
  }
  return std::nullopt;
}

}  // namespace

std::string choose_nccl_interface(bool named_it, const std::string& usual, const std::filesystem::path& system_file) {
  if (auto chosen = read_variable("NCCL_SOCKET_IFNAME")) return std::move(*chosen);
  // NCCL's files lose to the variable, so Heddle must not set it over them unasked.
  if (!named_it) {
    const auto home = read_variable("HOME");
    const std::string own_file = read_variable("NCCL_CONF_FILE").value_or(home ? *home + "/.nccl.conf" : "");
    if (auto chosen = interface_in(own_file)) return std::move(*chosen);
    if (auto chosen = interface_in(system_file)) return std::move(*chosen);
  }
  return usual.empty() ? "" : "=" + usual;  // without the sign, a name is a prefix
}

}  // namespace heddle
