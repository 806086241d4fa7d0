# How Heddle's own code is compiled. Nothing here reaches a project that links heddle::heddle.

function(heddle_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wnon-virtual-dtor
                                           $<$<BOOL:${HEDDLE_WERROR}>:-Werror>)
endfunction()

# Sets up an example, a benchmark or a library of theirs. They are compiled as Heddle is, and so can share its
# precompiled header.
function(heddle_program target)
  heddle_warnings(${target})
  target_link_libraries(${target} PUBLIC heddle::heddle)
  target_compile_definitions(${target} PRIVATE HEDDLE_VERSION="${PROJECT_VERSION}")
  # The property would give an executable -fPIE, and the header was compiled with -fPIC.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
  target_precompile_headers(${target} REUSE_FROM heddle)
endfunction()

# Sets up a test, or a program that only tests run. Unoptimised code compiles in a third of the time, which more than
# pays for a second precompiled header. It belongs to heddle_test_jobs.
function(heddle_test_program target)
  heddle_warnings(${target})
  target_link_libraries(${target} PRIVATE heddle::heddle GTest::gmock)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -O0)
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang) # HEDDLE_NEEDS uses __COUNTER__.
    target_compile_options(${target} PRIVATE -Wno-unknown-warning-option -Wno-c2y-extensions)
  endif()
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  if(target STREQUAL "heddle_test_jobs")
    target_precompile_headers(${target} PRIVATE <gmock/gmock.h> <torch/torch.h>)
  else()
    target_precompile_headers(${target} REUSE_FROM heddle_test_jobs)
  endif()
endfunction()

# Links CLI11. Where its headers allow, its functions are compiled once, not for ten seconds in every program.
function(heddle_link_cli11 target)
  heddle_require(CLI11)
  target_link_libraries(${target} PRIVATE CLI11::CLI11)
  if(NOT TARGET heddle_cli11)
    get_target_property(type CLI11::CLI11 TYPE)
    get_target_property(folders CLI11::CLI11 INTERFACE_INCLUDE_DIRECTORIES)
    list(TRANSFORM folders APPEND /CLI/impl/*_inl.hpp)
    file(GLOB headers ${folders})
    if(NOT type STREQUAL "INTERFACE_LIBRARY" OR NOT headers)
      return()
    endif()
    list(TRANSFORM headers REPLACE ".*/(CLI/impl/.*)" "#include <\\1>\n")
    string(JOIN "" text ${headers})
    file(CONFIGURE OUTPUT ${heddle_BINARY_DIR}/cli11.cpp CONTENT "${text}")
    add_library(heddle_cli11 STATIC EXCLUDE_FROM_ALL ${heddle_BINARY_DIR}/cli11.cpp)
    target_compile_features(heddle_cli11 PRIVATE cxx_std_20)
    target_compile_definitions(heddle_cli11 PUBLIC CLI11_COMPILE)
    target_compile_options(heddle_cli11 PRIVATE -O0)
    target_link_libraries(heddle_cli11 PRIVATE CLI11::CLI11)
  endif()
  target_link_libraries(${target} PRIVATE heddle_cli11)
endfunction()
