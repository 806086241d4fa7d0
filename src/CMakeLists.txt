target_precompile_headers(heddle PRIVATE <torch/nn/module.h> <torch/optim/optimizer.h>)

# Files that are chosen by platform, or that need flags of their own, come before the folders that hold them.
set_property(TARGET heddle PROPERTY HEDDLE_TAKEN ${CMAKE_CURRENT_SOURCE_DIR}/os/platform_macos.cpp)
if(APPLE)
  set_property(TARGET heddle PROPERTY HEDDLE_TAKEN ${CMAKE_CURRENT_SOURCE_DIR}/os/platform_linux.cpp)
endif()

heddle_find_nccl_headers(nccl_includes)
set(unused present.cpp)
if(nccl_includes)
  set(unused absent.cpp)
  list(TRANSFORM nccl_includes PREPEND -isystem)
  heddle_unit(heddle nccl comm/nccl/present.cpp PLAIN OPTIONS -DUSE_C10D_NCCL ${nccl_includes})
  heddle_unit(heddle cuda_graph device/cuda_graph/present.cpp PLAIN OPTIONS ${nccl_includes})
endif()
foreach(folder comm/nccl device/cuda_graph)
  set_property(TARGET heddle APPEND PROPERTY HEDDLE_TAKEN ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/${unused})
endforeach()

# The hot loops that are Heddle's own. GCC vectorises them only at -O3.
set(vectorise $<$<NOT:$<CONFIG:Debug>>:-O3>)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  # It warns of each loop that a sanitizer's checks keep from being vectorised.
  list(APPEND vectorise -Wno-pass-failed)
  if(NOT APPLE)
    # With aliases, it leaves a constructor undefined if only a HEDDLE_VECTORISED function calls it.
    list(APPEND vectorise -Xclang -mno-constructor-aliases)
  endif()
endif()
heddle_unit(heddle loops comm/combine.cpp checkpoint/value_check.cpp PLAIN OPTIONS ${vectorise})
# Without contraction, a result does not depend on the width of the vectors.
set(exact ${vectorise} -fno-math-errno -fno-trapping-math -ffp-contract=off)
heddle_unit(heddle kernels cpu/batch_norm.cpp cpu/max_pool_kernel.cpp cpu/patches.cpp PLAIN OPTIONS ${exact})
heddle_unit(heddle arrays cpu/attention_kernel.cpp cpu/column_sums.cpp cpu/direct_convolution.cpp cpu/loop.cpp cpu/loop_worker.cpp
            cpu/matrix_product.cpp cpu/small_losses.cpp cpu/transpose.cpp cpu/winograd.cpp cpu/zeros.cpp
            optim/cpu_adam.cpp
            PLAIN OPTIONS ${exact})
heddle_unit(heddle tiles cpu/product_block.cpp cpu/sparse_product.cpp PLAIN OPTIONS ${vectorise} -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2)
endif()
heddle_unit(heddle avx2 checkpoint/format/checksum_avx2.cpp PLAIN OPTIONS ${avx2})

# Without NDEBUG, RecordFunction's header asserts on a field that a release LibTorch does not have.
if(NOT CMAKE_BUILD_TYPE STREQUAL "Release" OR NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "-DNDEBUG")
  heddle_unit(heddle flops logging/count_flops.cpp PLAIN OPTIONS -DNDEBUG)
endif()

# These use no tensors. They compile faster without LibTorch's headers, and while those are being precompiled.
heddle_unit(heddle pt2 checkpoint/format/pt2/*.cpp PLAIN)
heddle_unit(heddle format checkpoint/format/*.cpp PLAIN)
heddle_unit(heddle os base/*.cpp os/*.cpp PLAIN)
foreach(folder config cluster launch)
  heddle_unit(heddle ${folder} ${folder}/*.cpp PLAIN)
endforeach()

heddle_unit(heddle comm comm/*.cpp OPTIONS -I${CMAKE_CURRENT_SOURCE_DIR}/comm/gloo_shim)
heddle_unit(heddle compile step/compile/*.cpp)
heddle_unit(heddle exported state/exported/*.cpp)
heddle_unit(heddle passes graph/passes/*.cpp)
foreach(folder checkpoint compat cpu data device fabric graph logging optim parallel precision state step)
  heddle_unit(heddle ${folder} ${folder}/*.cpp)
endforeach()
heddle_unit(heddle rest *.cpp)

# Headers only, and not linked, so that users of the static library need neither.
heddle_require(xxHash)
heddle_require(json)
get_target_property(json_includes nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(heddle SYSTEM PRIVATE ${json_includes} ${HEDDLE_XXHASH_INCLUDE_DIR})
