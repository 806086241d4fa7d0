#pragma once

#include <unistd.h>

namespace heddle {

/// The process that made an object. A forked child has a copy of the object, but not its threads, and it shares its
/// files and sockets with the parent. So the child must leave the object as it is, and not even destroy it.
class OwningProcess {
 public:
  [[nodiscard]] bool is_this_one() const { return getpid() == id_; }

 private:
  pid_t id_ = getpid();
};

/// A smart pointer's deleter that does nothing in a forked child.
struct DeleteUnlessForked {
  OwningProcess owner;

  template <class T>
  void operator()(T* object) const {
    if (owner.is_this_one()) delete object;
  }
};

}  // namespace heddle
