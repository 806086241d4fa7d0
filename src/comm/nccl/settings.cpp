#include "comm/nccl/settings.h"

#include <fstream>

#include "os/environment.h"

namespace heddle {

std::optional<std::string> read_nccl_files(const std::string& variable, const std::filesystem::path& system_file) {
  const auto home = read_variable("HOME");
  const std::filesystem::path own_file = read_variable("NCCL_CONF_FILE").value_or(home ? *home + "/.nccl.conf" : "");
  const std::string start = variable + "=";
  for (const std::filesystem::path& path : {own_file, system_file}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.ends_with('\r')) line.pop_back();
      if (line.starts_with(start)) return line.substr(start.size());
    }
  }
  return std::nullopt;
}

std::string choose_nccl_interface(bool named_it, const std::string& usual, const std::filesystem::path& system_file) {
  constexpr const char* kVariable = "NCCL_SOCKET_IFNAME";
  if (auto chosen = read_variable(kVariable)) return std::move(*chosen);
  if (auto chosen = read_nccl_files(kVariable, system_file); chosen && !named_it) return std::move(*chosen);
  return usual.empty() ? "" : "=" + usual;  // without the sign, a name is a prefix
}

}  // namespace heddle
