# heddle_find_nccl_headers(<variable>) sets the folders that ProcessGroupNCCL.hpp needs, or nothing if this LibTorch has
# no NCCL or they are missing. Nothing is linked but LibTorch, and no CUDA compiler is needed.
function(heddle_find_nccl_headers variable)
  set(${variable} "" PARENT_SCOPE)
  get_filename_component(prefix ${Torch_DIR}/../../.. ABSOLUTE)
  if(NOT HEDDLE_NCCL OR NOT EXISTS ${prefix}/lib/libtorch_cuda.so)
    return()
  endif()

  # A wheel's own come first: nccl.h decides the size of a struct that LibTorch shares.
  file(GLOB hints ${prefix}/../nvidia/*/include ${prefix}/include ${prefix}/targets/*/include)
  find_program(HEDDLE_NVCC nvcc PATHS /usr/local/cuda/bin)
  if(HEDDLE_NVCC)
    file(REAL_PATH ${HEDDLE_NVCC} nvcc)
    get_filename_component(toolkit ${nvcc}/../.. ABSOLUTE)
    list(APPEND hints ${toolkit}/include)
  endif()
  foreach(header nccl.h cuda_runtime.h crt/host_config.h nv/target cublas_v2.h cusparse.h cusolverDn.h)
    string(MAKE_C_IDENTIFIER HEDDLE_DIR_OF_${header} folder)
    find_path(${folder} ${header} HINTS ${hints} PATH_SUFFIXES cccl)
    mark_as_advanced(${folder})
    if(NOT ${folder})
      message(WARNING "Heddle: ${header} was not found, so tensors will travel between GPUs through host memory, not "
                      "NCCL, and compiled steps will use no CUDA graphs. "
                      "Install the CUDA toolkit and NCCL's headers, or set HEDDLE_NCCL=OFF.")
      return()
    endif()
    list(APPEND folders ${${folder}})
  endforeach()
  list(REMOVE_DUPLICATES folders)
  list(REMOVE_ITEM folders /usr/include)
  message(STATUS "Heddle: building with NCCL")
  set(${variable} ${folders} PARENT_SCOPE)
endfunction()
