#include "os/loaded_code.h"

#include <dlfcn.h>

namespace heddle {
namespace {

/// Null for the program itself, which is never unloaded.
void* pin_library_with(const void* address) {
  Dl_info library = {};
  if (dladdr(address, &library) == 0) return nullptr;
  void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD | RTLD_NODELETE);
  if (handle == nullptr) dlerror();  // or the host would find it
  return handle;
}

}  // namespace

void keep_own_code_loaded() {
  [[maybe_unused]] static const void* const kLibrary =
      pin_library_with(reinterpret_cast<const void*>(&pin_library_with));
}

void* find_function(const char* name, const void* neighbour) {
  void* library = pin_library_with(neighbour);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) function = dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) dlerror();
  return function;
}

}  // namespace heddle
