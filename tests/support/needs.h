#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

namespace heddle::testing {

/// What a test needs of the job that runs it. Jobs that lack it leave the test out.
enum class Need : std::uint8_t {
  kSeveralRanks,
  kOneNode,
  kCpu,
  kAccelerator,
  kTestDevice,
  kNoTestDevice,
  kNoCuda,
  kNoOffload,
  /// Any strategy would give the same result, so only ddp's jobs run it.
  kOneStrategy,
  kWholeOptimizers,    ///< ddp
  kWholeGradients,     ///< ddp and ZeRO stage 1
  kWholeParameters,    ///< all but stage 3
  kShardedState,       ///< stages 1 to 3
  kShardedGradients,   ///< stages 2 and 3
  kShardedParameters,  ///< stage 3
  /// Jobs with tensor parallelism run only the tests that declare one of these two.
  kTensorParallel,
  kWithOrWithoutTensorParallel,
};

/// The job that this process is a rank of.
struct JobKind {
  int ranks;
  int nodes;
  int tensor_parallel;
  std::string strategy;
  std::string accelerator;
};

bool declare_needs(const char* name, std::initializer_list<Need> needs);

/// A GoogleTest filter for those of `wanted` whose needs the job meets. `wanted` is a filter too, and an empty one
/// stands for the tests of tests/ranks. Throws if a declaration names no test.
std::string filter_for(const JobKind& job, const std::string& wanted);

}  // namespace heddle::testing

/// Declares the needs of a suite, or of one test:
///
///     HEDDLE_NEEDS(ShardedMemory, kSeveralRanks, kCpu);
///     HEDDLE_NEEDS(Precisions.Learn, kOneNode);
#define HEDDLE_NEEDS(name, ...)                                                \
  [[maybe_unused]] const bool HEDDLE_NEEDS_JOIN(kDeclared, __COUNTER__) = [] { \
    using enum ::heddle::testing::Need;                                        \
    return ::heddle::testing::declare_needs(#name, {__VA_ARGS__});             \
  }()
#define HEDDLE_NEEDS_JOIN(first, second) HEDDLE_NEEDS_PASTE(first, second)
#define HEDDLE_NEEDS_PASTE(first, second) first##second
