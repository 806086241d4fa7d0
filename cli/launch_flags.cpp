#include "launch_flags.h"

#include <heddle/options.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "config/overrides.h"

namespace {

void add_override(CLI::App& command, const std::string& flag, const std::string& help) {
  std::string variable = "HEDDLE_";
  for (const char letter : flag.substr(2)) variable += letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  const auto set_variable = [flag, variable](const std::string& value) {
    if (value.empty()) throw CLI::ValidationError(flag, "the value is empty");
    if (setenv(variable.c_str(), value.c_str(), /*replace=*/1) != 0)
      throw std::system_error(errno, std::generic_category());
    try {
      heddle::Options checked;
      heddle::apply_overrides(checked);
    } catch (const heddle::UsageError& error) {
      // A bad variable from outside may yet be replaced by a later flag.
      if (std::string_view(error.what()).ends_with(variable + ".")) throw CLI::ValidationError(flag, error.what());
    }
  };
  command.add_option_function<std::string>(in_both_spellings(flag), set_variable, help + " (sets " + variable + ")");
}

}  // namespace

std::string in_both_spellings(const std::string& flag) {
  std::string with_underscores = flag;
  std::replace(with_underscores.begin() + 2, with_underscores.end(), '-', '_');
  return with_underscores == flag ? flag : flag + "," + with_underscores;
}

void add_launch_flags(CLI::App& command) {
  add_override(command, "--accelerator", "The kind of device, such as cuda");
  add_override(command, "--devices", "Per node: a count, auto, or ids such as 0,2");
  add_override(command, "--strategy", "How ranks share the work, such as ddp");
  add_override(command, "--precision", "Such as 32-true or bf16-mixed");
  add_override(command, "--num-nodes", "How many nodes run this command");
  add_override(command, "--node-rank", "Which of them this is, from 0");
  add_override(command, "--main-address", "The name or address of node 0");
  add_override(command, "--main-port", "A free port on node 0, by default 29400");
  add_override(command, "--job-id", "Any text; nodes with another are turned away");
  add_override(command, "--network-interface", "For collectives between nodes, such as ib0");
}
