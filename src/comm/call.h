#pragma once

#include <heddle/call_site.h>

#include <string>

#include "base/text.h"

namespace heddle {

/// What a rank is about to do with the others.
struct Call {
  /// Everything that the ranks must agree on, in words that an error can quote.
  std::string what;
  CallSite site = {};
  bool same_site = false;

  /// "barrier at train.cpp:57"
  [[nodiscard]] std::string text() const {
    return site.line == 0 ? what : concat(what, " at ", site.file, ":", site.line);
  }
};

}  // namespace heddle
