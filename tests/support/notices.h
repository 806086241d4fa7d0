#pragma once

#include <algorithm>
#include <functional>
#include <string>

#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {

/// What rank 0 writes to stderr during `action`, on every rank. Collective.
inline std::string notices_of(const Fabric& fabric, const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  try {
    action();
  } catch (...) {
    ::testing::internal::GetCapturedStderr();
    throw;
  }
  const std::string own = ::testing::internal::GetCapturedStderr();
  EXPECT_TRUE(fabric.is_global_zero() || own.empty()) << own;
  return fabric.broadcast(own);
}

/// `text` is one line, which contains all of `parts`.
inline ::testing::AssertionResult is_one_notice(const std::string& text, std::initializer_list<std::string> parts) {
  if (std::ranges::count(text, '\n') != 1) return ::testing::AssertionFailure() << "not one line: " << text;
  return contains(text, parts);
}

}  // namespace heddle::testing
