# Builds the manual's programs as a user's project would. test_manual.py extracts them into the folder PROGRAMS.
cmake_minimum_required(VERSION 3.25)
project(manual LANGUAGES CXX)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_COMPILER_LAUNCHER "") # Every run has a new folder, so ccache would only fill up.
find_package(heddle REQUIRED)
link_libraries(heddle::heddle)
add_compile_options(-fmacro-prefix-map=${PROGRAMS}/=) # The pages show call sites without a folder.

file(WRITE ${PROJECT_BINARY_DIR}/empty.cpp "")
add_library(shared_headers OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
target_precompile_headers(shared_headers PRIVATE <heddle/heddle.h> <torch/torch.h>)

file(GLOB sources ${PROGRAMS}/*.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_precompile_headers(${name} REUSE_FROM shared_headers)
endforeach()
