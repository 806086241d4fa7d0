#include "compat/dispatch_keys.h"

#include "compat/generators.h"

namespace heddle {

ThreadKeys kernel_keys() {
  ThreadKeys keys = thread_keys();
  keys.included_ = c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
  // `randn` and its like take no generator, and draw through an operator that does.
  if (GeneratorScope::current() != nullptr) keys.included_ = keys.included_.add(kRandomKey);
  keys.excluded_ = c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return keys;
}

}  // namespace heddle
