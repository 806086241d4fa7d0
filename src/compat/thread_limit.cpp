#include "compat/thread_limit.h"

#include <ATen/Parallel.h>

#include "os/loaded_code.h"

namespace heddle {
namespace {

thread_local std::optional<int> own_thread_limit;

/// Looked up when the program runs, because Heddle links neither LibTorch's OpenMP nor its MKL.
template <class Signature>
Signature* function_beside_libtorch(const char* name) {
  return reinterpret_cast<Signature*>(find_function(name, reinterpret_cast<const void*>(&at::get_num_threads)));
}

}  // namespace

bool ThreadLimit::set(int threads) {
  static auto* const kLimitOpenMp = function_beside_libtorch<void(int)>("omp_set_num_threads");
  static auto* const kLimitMkl = function_beside_libtorch<int(int)>("MKL_Set_Num_Threads_Local");
  static auto* const kLetMklChoose = function_beside_libtorch<void(int)>("MKL_Set_Dynamic");
  // A thread's first parallel loop would set the process's count, once in LibTorch's code and once in the program's.
  at::internal::lazy_init_num_threads();
  own_thread_limit = threads;
  if (at::get_num_threads() == threads) return true;
  if (kLimitOpenMp != nullptr) kLimitOpenMp(threads);
  if (kLimitMkl != nullptr) kLimitMkl(threads);
  // As `at::set_num_threads` does. MKL must divide a product as it would in a process, or it would round differently.
  if (kLetMklChoose != nullptr && threads > 1) kLetMklChoose(0);
  return at::get_num_threads() == threads;
}

ThreadLimit::ThreadLimit() : threads_(own_thread_limit) {}

void ThreadLimit::inherit() const {
  if (threads_) set(*threads_);
}

}  // namespace heddle
