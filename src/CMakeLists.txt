file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(nccl/[a-z]+|platform_[a-z]+)\\.cpp$")
target_sources(heddle PRIVATE ${sources} os/platform_$<IF:$<PLATFORM_ID:Darwin>,macos,linux>.cpp)

heddle_find_nccl_headers(nccl_includes)
if(nccl_includes)
  target_sources(heddle PRIVATE comm/nccl/present.cpp)
  list(TRANSFORM nccl_includes PREPEND -isystem)
  set_source_files_properties(comm/nccl/present.cpp TARGET_DIRECTORY heddle
                              PROPERTIES COMPILE_OPTIONS "-DUSE_C10D_NCCL;${nccl_includes}" SKIP_PRECOMPILE_HEADERS ON)
else()
  target_sources(heddle PRIVATE comm/nccl/absent.cpp)
endif()

target_precompile_headers(heddle PRIVATE <torch/nn/module.h> <torch/optim/optimizer.h>)

set_source_files_properties(comm/gloo_network.cpp TARGET_DIRECTORY heddle
                            PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/comm/gloo_shim)
# The hot loops that are Heddle's own. GCC vectorises them only at -O3.
set_source_files_properties(comm/combine.cpp checkpoint/value_check.cpp TARGET_DIRECTORY heddle
                            PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3> SKIP_PRECOMPILE_HEADERS ON)

set_source_files_properties(
  cpu/batch_norm.cpp cpu/patches.cpp cpu/product_panel.cpp cpu/transpose.cpp optim/cpu_adam.cpp
  TARGET_DIRECTORY heddle
  PROPERTIES COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug>>:-O3>;-fno-math-errno;-ffp-contract=off" SKIP_PRECOMPILE_HEADERS ON)

# Without NDEBUG, RecordFunction's header asserts on a field that a release LibTorch does not have.
set_source_files_properties(logging/count_flops.cpp TARGET_DIRECTORY heddle PROPERTIES COMPILE_DEFINITIONS NDEBUG SKIP_PRECOMPILE_HEADERS ON)

# These use no tensors, and compile faster without LibTorch's headers.
file(GLOB plain CONFIGURE_DEPENDS checkpoint/format/*.cpp cluster/*.cpp launch/*.cpp cpu/block_cache.cpp logging/log_file.cpp os/socket.cpp os/platform*.cpp)
set_source_files_properties(${plain} TARGET_DIRECTORY heddle PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(checkpoint/format/checksum_avx2.cpp TARGET_DIRECTORY heddle PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

# Headers only, and not linked, so that users of the static library need neither.
heddle_require(xxHash)
heddle_require(json)
get_target_property(json_includes nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(heddle SYSTEM PRIVATE ${json_includes} ${HEDDLE_XXHASH_INCLUDE_DIR})
