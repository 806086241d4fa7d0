heddle_require(zlib)
include(GoogleTest)

add_executable(example_tests)
heddle_unit(example_tests examples *_test.cpp)
heddle_test_program(example_tests)
target_link_libraries(example_tests PRIVATE heddle_example_common GTest::gtest_main ZLIB::ZLIB)
add_dependencies(example_tests device_benchmark embedded gan gpt heddle_bench image_classifier iris multi_task ppo)

# Paths go in a header, because a definition would stop the shared precompiled header from matching.
file(
  GENERATE
  OUTPUT paths.h
  CONTENT
    "#pragma once
inline constexpr const char* kBench = \"$<TARGET_FILE:heddle_bench>\";
inline constexpr const char* kImageClassifier = \"$<TARGET_FILE:image_classifier>\";
inline constexpr const char* kDeviceBenchmark = \"$<TARGET_FILE:device_benchmark>\";
inline constexpr const char* kEmbedded = \"$<TARGET_FILE:embedded>\";
inline constexpr const char* kGan = \"$<TARGET_FILE:gan>\";
inline constexpr const char* kPpo = \"$<TARGET_FILE:ppo>\";
inline constexpr const char* kGpt = \"$<TARGET_FILE:gpt>\";
inline constexpr const char* kIris = \"$<TARGET_FILE:iris>\";
inline constexpr const char* kMultiTask = \"$<TARGET_FILE:multi_task>\";
inline constexpr const char* kTimmParameters = \"${CMAKE_CURRENT_SOURCE_DIR}/timm_resnet50_parameters.txt\";
")
target_include_directories(example_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

set(filter *)
if(APPLE) # These tests start two ranks.
  set(filter "-*TwoRanks*:*UnderEveryStrategy:*.FailsOnATruncatedFileAndNamesIt:Examples.Resume*:Benchmark.*")
endif()
gtest_discover_tests(example_tests TEST_FILTER ${filter} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)
