if(HEDDLE_BUILD_CLI)
  add_dependencies(heddle_tests heddle_cli)
endif()
# A header, because a definition would stop the precompiled header from matching.
file(GENERATE OUTPUT fixtures.h
     CONTENT "#pragma once\ninline constexpr const char* kFixtures = \"${CMAKE_CURRENT_SOURCE_DIR}/fixtures\";\n")
target_include_directories(heddle_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

heddle_suite(checkpoint.files "CheckpointFiles.*:CheckpointValues.*:CheckpointPack*:CheckpointFormats.*")
heddle_suite(checkpoint.ddp.1 "CheckpointRanks.*")
heddle_suite(exported.1 "ExportedFiles.*:Exported.*:Export.*")
if(APPLE) # The rest needs several ranks, or tools for Linux.
  return()
endif()

add_executable(checkpoint_scenarios scenarios.cpp)
heddle_test_program(checkpoint_scenarios)
add_dependencies(heddle_tests checkpoint_scenarios)
heddle_suite(checkpoint.processes "ProcessCheckpoint*")
heddle_suite(checkpoint.layouts "CheckpointLayouts.*" --ranks=4)
heddle_suite(checkpoint.ddp.2.gloo "CheckpointRanks.*" GLOO --ranks=2)
heddle_suite(checkpoint.zero1.3 "CheckpointRanks.*" --ranks=3 --strategy=zero1)
heddle_suite(checkpoint.fsdp.3 "CheckpointRanks.*" --ranks=3 --strategy=fsdp)
heddle_suite(checkpoint.offload.2 "CheckpointRanks.*" --ranks=2 --strategy=fsdp_cpu_offload --accelerator=hostdev)
heddle_suite(exported.ddp.2.accelerator "Exported.*:Export.*" --ranks=2 --accelerator=hostdev)
heddle_suite(exported.zero2.2 "Exported.*:Export.*" --ranks=2 --strategy=zero2)
heddle_suite(exported.fsdp.3 "Exported.*:Export.*" --ranks=3 --strategy=fsdp)
heddle_suite(exported.fsdp.4.tensor2 "Export.*" --ranks=4 --strategy=fsdp --tensor_parallel=2)
set_tests_properties(checkpoint.fsdp.3 PROPERTIES LABELS threads)

add_subdirectory(../fuzz fuzz)
if(HEDDLE_BUILD_EXAMPLES)
  add_subdirectory(../interop interop)
endif()
