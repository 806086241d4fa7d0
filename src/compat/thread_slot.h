#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>
#include <utility>

namespace heddle {

/// The two slots that LibTorch 2.11 to 2.16 keeps for its own tests.
enum class Slot : bool { kGenerator, kFlopCount };

/// Gives the calling thread a `Value` while it lives. Unlike a `thread_local`, the value follows the work to autograd's
/// threads, and into a recomputed call.
template <Slot Which, class Value>
class ThreadSlot {
 public:
  explicit ThreadSlot(Value value) : guard_(kind(), std::make_shared<Holder>(std::move(value))) {}

  /// The innermost, or null.
  static Value* current() {
    auto* holder = static_cast<Holder*>(c10::ThreadLocalDebugInfo::get(kind()));
    return holder != nullptr ? &holder->value : nullptr;
  }

 private:
  struct Holder final : c10::DebugInfoBase {
    explicit Holder(Value held) : value(std::move(held)) {}
    Value value;
  };

  static c10::DebugInfoKind kind() {
    return Which == Slot::kGenerator ? c10::DebugInfoKind::TEST_INFO : c10::DebugInfoKind::TEST_INFO_2;
  }

  c10::DebugInfoGuard guard_;
};

}  // namespace heddle
