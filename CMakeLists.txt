cmake_minimum_required(VERSION 3.25)
project(
  heddle
  VERSION 0.2.0
  DESCRIPTION "Scales a hand-written LibTorch training loop"
  LANGUAGES CXX)

option(HEDDLE_BUILD_CLI "Build the heddle command" ${PROJECT_IS_TOP_LEVEL})
option(HEDDLE_BUILD_EXAMPLES "Build the examples and the benchmark" ${PROJECT_IS_TOP_LEVEL})
option(HEDDLE_INSTALL "Generate install rules" ${PROJECT_IS_TOP_LEVEL})
option(HEDDLE_NCCL "Use NCCL, if LibTorch has it" ON)
option(HEDDLE_UNITY "Compile each folder as one file" ON)
option(HEDDLE_WERROR "Treat warnings in Heddle's own code as errors" OFF)

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests" ON)
  include(cmake/TopLevelDefaults.cmake)
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/LibTorch.cmake)
include(cmake/Nccl.cmake)
include(cmake/Programs.cmake)
include(cmake/Unity.cmake)

heddle_find_libtorch()
find_package(Threads REQUIRED)

add_library(heddle)
add_library(heddle::heddle ALIAS heddle)
target_compile_features(heddle PUBLIC cxx_std_20)
target_compile_definitions(heddle PRIVATE HEDDLE_VERSION="${PROJECT_VERSION}")
target_include_directories(
  heddle
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(heddle PUBLIC heddle::libtorch Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(
  heddle
  PROPERTIES POSITION_INDEPENDENT_CODE ON
             DEFINE_SYMBOL "" # The programs that share the precompiled header would lack it.
             VERSION ${PROJECT_VERSION}
             SOVERSION ${PROJECT_VERSION}) # Source compatibility is promised; ABI is not.
heddle_warnings(heddle)
add_subdirectory(src)

if(HEDDLE_BUILD_CLI)
  add_subdirectory(cli)
endif()
if(HEDDLE_BUILD_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
# A parent project's BUILD_TESTING is about its own tests.
if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  add_subdirectory(tests)
endif()
if(HEDDLE_INSTALL)
  include(cmake/Install.cmake)
endif()
