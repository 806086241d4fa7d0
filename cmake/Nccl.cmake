# Sets HEDDLE_NCCL_VERSION to that of the nccl.h that LibTorch was compiled with, as in 2.28, unless it is set already.
function(_heddle_ask_libtorch_for_nccl_version)
  if(HEDDLE_NCCL_VERSION OR CMAKE_CROSSCOMPILING)
    return()
  endif()
  try_run(
    status compiled
    SOURCES ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/nccl_version.cpp
    NO_CACHE
    LINK_LIBRARIES heddle::libtorch
    RUN_OUTPUT_STDOUT_VARIABLE version)
  if(compiled AND status EQUAL 0)
    set(HEDDLE_NCCL_VERSION ${version} PARENT_SCOPE)
  else()
    message(WARNING "Heddle: LibTorch could not be asked for its version of NCCL, so only launch will check nccl.h.")
  endif()
endfunction()

# ncclConfig_t is part of a class that Heddle allocates and LibTorch fills, and it grows from one version to the next.
function(_heddle_check_nccl_header result folder)
  file(STRINGS ${folder}/nccl.h lines REGEX "^#define NCCL_M(AJ|IN)OR ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . version)
  if(HEDDLE_NCCL_VERSION AND NOT version VERSION_EQUAL HEDDLE_NCCL_VERSION)
    message(STATUS "Heddle: ${folder}/nccl.h is of NCCL ${version}, but LibTorch needs ${HEDDLE_NCCL_VERSION}")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# heddle_find_nccl_headers(<variable>) sets the folders that ProcessGroupNCCL.hpp needs, or nothing if this LibTorch has
# no NCCL or they are missing. Nothing is linked but LibTorch, and no CUDA compiler is needed.
function(heddle_find_nccl_headers variable)
  set(${variable} "" PARENT_SCOPE)
  get_filename_component(prefix ${Torch_DIR}/../../.. ABSOLUTE)
  if(NOT HEDDLE_NCCL OR NOT EXISTS ${prefix}/lib/libtorch_cuda.so)
    return()
  endif()

  # A wheel's own come first.
  file(GLOB hints ${prefix}/../nvidia/*/include ${prefix}/include ${prefix}/targets/*/include)
  find_program(HEDDLE_NVCC nvcc PATHS /usr/local/cuda/bin)
  if(HEDDLE_NVCC)
    file(REAL_PATH ${HEDDLE_NVCC} nvcc)
    get_filename_component(toolkit ${nvcc}/../.. ABSOLUTE)
    list(APPEND hints ${toolkit}/include)
  endif()
  _heddle_ask_libtorch_for_nccl_version()
  set(matches TRUE)
  if(HEDDLE_DIR_OF_nccl_h)
    _heddle_check_nccl_header(matches ${HEDDLE_DIR_OF_nccl_h})
  endif()
  if(NOT matches)
    message(FATAL_ERROR "Heddle needs the nccl.h of NCCL ${HEDDLE_NCCL_VERSION}, as LibTorch was compiled with that. "
                        "Set HEDDLE_DIR_OF_nccl_h to its folder, or HEDDLE_NCCL=OFF.")
  endif()
  foreach(header nccl.h cuda_runtime.h crt/host_config.h nv/target cublas_v2.h cusparse.h cusolverDn.h)
    string(MAKE_C_IDENTIFIER HEDDLE_DIR_OF_${header} folder)
    set(check "")
    if(header STREQUAL "nccl.h")
      set(check VALIDATOR _heddle_check_nccl_header)
      string(STRIP "nccl.h ${HEDDLE_NCCL_VERSION}" wanted)
    else()
      set(wanted ${header})
    endif()
    find_path(${folder} ${header} HINTS ${hints} PATH_SUFFIXES cccl ${check})
    mark_as_advanced(${folder})
    if(NOT ${folder})
      message(WARNING "Heddle: ${wanted} was not found, so tensors will travel between GPUs through host memory, not "
                      "NCCL, and compiled steps will use no CUDA graphs. "
                      "Install the CUDA toolkit and NCCL's headers, or set HEDDLE_NCCL=OFF.")
      return()
    endif()
    list(APPEND folders ${${folder}})
  endforeach()
  list(REMOVE_DUPLICATES folders)
  list(REMOVE_ITEM folders /usr/include)
  message(STATUS "Heddle: building with NCCL ${HEDDLE_NCCL_VERSION}")
  set(${variable} ${folders} PARENT_SCOPE)
endfunction()
