#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace heddle {

/// Divides [0, count) among LibTorch's threads, no more of them than can each have `grain`, and calls `work` with each
/// part's first index and end. `at::parallel_for` is inline, and would need Heddle to link LibTorch's very OpenMP.
void in_parallel(std::int64_t count, std::int64_t grain, c10::function_ref<void(std::int64_t, std::int64_t)> work);

/// The same for `threads` of them, in pieces of `piece`. A thread that has finished its own part takes pieces of the
/// others', because cores differ in speed: by their kind, or by what else runs on them.
void in_pieces(std::int64_t count, std::int64_t threads, std::int64_t piece,
               c10::function_ref<void(std::int64_t, std::int64_t)> work);

/// How many of those threads can each have `least` of some work. At least 1.
std::int64_t threads_for(std::int64_t work, std::int64_t least);

}  // namespace heddle
