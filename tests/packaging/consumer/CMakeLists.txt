cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(HEDDLE_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(
    heddle
    GIT_REPOSITORY ${HEDDLE_GIT_URL}
    GIT_TAG main)
  FetchContent_MakeAvailable(heddle)
else()
  # As the first release's manual has it. Never raise this version: every later release must satisfy it.
  find_package(heddle 0.1 REQUIRED)
  message(STATUS "Asked for Heddle 0.1, and found ${heddle_VERSION} in ${heddle_DIR}")
endif()

if(CMAKE_BUILD_TYPE
   OR CMAKE_RUNTIME_OUTPUT_DIRECTORY
   OR DEFINED BUILD_TESTING
   OR TARGET heddle_pch)
  message(FATAL_ERROR "Heddle's own settings or programs leaked into the project that uses it.")
endif()

# Many users look for LibTorch themselves as well.
if(TARGET torch)
  find_package(Torch REQUIRED)
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE heddle::heddle)
