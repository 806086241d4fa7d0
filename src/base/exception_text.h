#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

namespace heddle {

/// An exception's message, without the backtrace that LibTorch appends to its own.
inline std::string text_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "something that is not a std::exception";
  }
}

}  // namespace heddle
