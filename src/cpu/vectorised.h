#pragma once

/// Compiles a function for each vector width, for the loader to pick from. What it calls must be inlined.
/// ThreadSanitizer is not ready when the loader picks.
#if defined(__x86_64__) && defined(__linux__) && !defined(__SANITIZE_THREAD__)
#define HEDDLE_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define HEDDLE_VECTORISED
#endif

/// Before a loop in which no iteration reads what another writes.
#ifdef __clang__
#define HEDDLE_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define HEDDLE_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif
