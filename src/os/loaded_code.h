#pragma once

/// The program and the libraries that the dynamic linker has loaded.
namespace heddle {

/// Keeps Heddle's code mapped even if the host unloads the plug-in that holds it. LibTorch goes on calling the kernels
/// and the allocator that it was given.
void keep_own_code_loaded();

/// A function in the library that holds `neighbour`, or in one that it links, or else anywhere. Null if there is none.
void* find_function(const char* name, const void* neighbour);

}  // namespace heddle
