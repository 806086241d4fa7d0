#pragma once

#include <array>
#include <optional>
#include <string>

#include "os/descriptor.h"

/// The socket from the ranks to `heddle run`. Each rank's output pipes are sent over it, so that lines do not mix.
namespace heddle {

/// For stdout and stderr.
using OutputEnds = std::array<Descriptor, 2>;

struct OutputPipes {
  OutputPipes();
  /// "NAME=VALUE", for the environment of a process that writes to these pipes and inherits `console`.
  [[nodiscard]] std::string variable(int console) const;

  OutputEnds reading;
  OutputEnds writing;
};

struct ConsoleMessage {
  enum class Kind : char {
    kFirstRank,  ///< `rank` is that of the process that `heddle run` started. `text` is the watchdog's seconds.
    kNewRank,    ///< `rank` writes to `pipes`.
    kFailure,    ///< `text` is to be printed last.
  };
  Kind kind;
  int rank = 0;
  std::string text = {};
  OutputEnds pipes = {};
};

/// Returns the socket's two ends: first that of `heddle run`, then that of the ranks.
std::array<Descriptor, 2> open_console();
/// Does not wait.
std::optional<ConsoleMessage> receive_on_console(const Descriptor& console);

/// This process's end. Empty unless both stdout and stderr still lead to `heddle run`.
std::optional<int> own_console();
/// False if this process has no console, or the message could not be sent.
bool send_to_console(const ConsoleMessage& message);

}  // namespace heddle
