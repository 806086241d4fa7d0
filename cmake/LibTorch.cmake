# Finds LibTorch, for the build and for the installed package.

# heddle_locate_libtorch(<variable> [<last place to search>]) sets the folder that holds LibTorch's lib/ and share/.
function(heddle_locate_libtorch variable)
  find_path(
    Torch_DIR TorchConfig.cmake
    HINTS ${Torch_ROOT} ENV Torch_ROOT
    PATHS ${ARGN}
    PATH_SUFFIXES share/cmake/Torch Torch
    DOC "The folder of LibTorch's TorchConfig.cmake")
  if(NOT Torch_DIR AND NOT TARGET torch)
    message(FATAL_ERROR "Heddle needs LibTorch, and there is none on CMAKE_PREFIX_PATH. Add the folder that holds "
                        "share/cmake/Torch: a conda environment, an unpacked LibTorch zip or site-packages/torch.")
  endif()
  get_filename_component(prefix ${Torch_DIR}/../../.. ABSOLUTE)
  # A project that has found LibTorch itself will link that one, wherever Torch_DIR points now.
  if(TARGET torch)
    get_target_property(imported torch IMPORTED)
    if(imported)
      get_target_property(library torch LOCATION)
      get_filename_component(prefix ${library}/../.. ABSOLUTE)
    endif()
  endif()
  set(${variable} ${prefix} PARENT_SCOPE)
endfunction()

# heddle_describe_libtorch(<variable> <folder>) sets a text that differs between builds of LibTorch, but not between
# copies of one. The library's size tells builds of one version apart. A checksum would not do: conda writes each
# environment's path into the files that it installs.
function(heddle_describe_libtorch variable prefix)
  set(version "of unknown version")
  if(EXISTS ${prefix}/share/cmake/Torch/TorchConfigVersion.cmake)
    file(STRINGS ${prefix}/share/cmake/Torch/TorchConfigVersion.cmake line REGEX "^set\\(PACKAGE_VERSION " LIMIT_COUNT 1)
    string(REGEX MATCH "[0-9][^\"]*" version "${line}")
  endif()
  set(text "LibTorch ${version}")
  if(EXISTS ${prefix}/lib/libtorch_cuda.so)
    string(APPEND text " with CUDA")
  endif()
  set(library ${prefix}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX})
  if(EXISTS ${library})
    file(REAL_PATH ${library} library)
    file(SIZE ${library} bytes)
    string(APPEND text " (libtorch_cpu has ${bytes} bytes)")
  endif()
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

# heddle_find_libtorch([<last place to search>]) defines heddle::libtorch.
#
# The targets are GLOBAL because LibTorch's link flags name them in generator expressions, which CMake evaluates in
# the folder of whoever links Heddle.
function(heddle_find_libtorch)
  if(TARGET heddle::libtorch)
    return()
  endif()
  add_library(heddle::libtorch INTERFACE IMPORTED GLOBAL)
  heddle_locate_libtorch(prefix ${ARGN})

  # LibTorch may bring a newer libstdc++ (conda) or NCCL (the wheel) than the system's. The loader picks its copies,
  # but GNU ld checks LibTorch's own undefined symbols against the system's.
  target_link_options(heddle::libtorch INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)

  if(NOT TARGET torch)
    if(EXISTS ${prefix}/lib/libtorch_cuda.so)
      _heddle_link_libtorch_without_toolkit(${prefix})
      return()
    endif()
    find_package(Torch REQUIRED GLOBAL)
  endif()
  target_link_libraries(heddle::libtorch INTERFACE torch)
endfunction()

# A CUDA build's TorchConfig.cmake insists on the CUDA toolkit, which linking and running do not need. The PyPI wheel
# is such a build even on machines that have no GPU. A project with CUDA code of its own finds Torch first.
function(_heddle_link_libtorch_without_toolkit prefix)
  message(STATUS "Heddle: linking the CUDA build of LibTorch in ${prefix} directly")
  target_include_directories(heddle::libtorch INTERFACE ${prefix}/include ${prefix}/include/torch/csrc/api/include)
  target_compile_definitions(heddle::libtorch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  # The 2.11 wheel exports a std::filesystem::remove_all of its own that crashes, so the real one must be found first.
  target_link_libraries(heddle::libtorch INTERFACE stdc++)
  # Nothing names a symbol of libtorch.so, but loading it is what registers the CUDA kernels.
  target_link_libraries(
    heddle::libtorch INTERFACE "-Wl,--push-state,--no-as-needed,${prefix}/lib/libtorch.so,--pop-state"
                               ${prefix}/lib/libtorch_cuda.so ${prefix}/lib/libtorch_cpu.so ${prefix}/lib/libc10_cuda.so
                               ${prefix}/lib/libc10.so)
endfunction()
