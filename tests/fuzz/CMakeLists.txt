# libFuzzer comes with clang, which need not be the project's compiler. The parsers use no LibTorch, so it builds them
# on their own.
set(HEDDLE_FUZZ_COMPILER "$ENV{HEDDLE_FUZZ_COMPILER}" CACHE FILEPATH "A clang++ with libFuzzer; none leaves the fuzzers out")
# Never built: it gives the linter the file's flags.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL parsers.cpp)
target_include_directories(fuzz_targets PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_targets PRIVATE heddle::heddle)
if(NOT HEDDLE_FUZZ_COMPILER)
  message(STATUS "Heddle: HEDDLE_FUZZ_COMPILER is not set, so the fuzzers are left out")
  return()
endif()

heddle_require(json)
heddle_require(xxHash)
get_target_property(json_includes nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/checkpoint/format/*.cpp)
set(avx2 ${PROJECT_SOURCE_DIR}/src/checkpoint/format/checksum_avx2.cpp)
list(REMOVE_ITEM sources ${avx2})
heddle_write_unit(${CMAKE_CURRENT_BINARY_DIR}/format.cpp ${sources} ${PROJECT_SOURCE_DIR}/src/base/bounded_json.cpp)
foreach(source ${CMAKE_CURRENT_BINARY_DIR}/format.cpp ${avx2} ${CMAKE_CURRENT_SOURCE_DIR}/parsers.cpp)
  cmake_path(GET source STEM name)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${HEDDLE_FUZZ_COMPILER} -std=c++20 ${sanitizers} -I${PROJECT_SOURCE_DIR}/include
            -I${PROJECT_SOURCE_DIR}/src "-isystem$<JOIN:${json_includes};${HEDDLE_XXHASH_INCLUDE_DIR},;-isystem>" -MD -MF
            ${name}.d -MT ${CMAKE_CURRENT_BINARY_DIR}/${name}.o -c ${source} -o ${name}.o
    DEPENDS ${source}
    DEPFILE ${name}.d
    COMMAND_EXPAND_LISTS VERBATIM)
  list(APPEND objects ${name}.o)
endforeach()
set(fuzzer ${PROJECT_BINARY_DIR}/bin/heddle_fuzz)
add_custom_command(OUTPUT ${fuzzer} COMMAND ${HEDDLE_FUZZ_COMPILER} ${sanitizers} ${objects} -o ${fuzzer} DEPENDS ${objects} VERBATIM)
add_custom_target(fuzzers ALL DEPENDS ${fuzzer})
add_dependencies(test_programs fuzzers)

foreach(parser csv manifest pack pickle pt2_archive pt2_formula pt2_program safetensors shard_index torch_archive)
  file(GLOB seeds ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${parser}/*)
  list(JOIN seeds "," seeds)
  add_test(NAME fuzz.${parser} COMMAND ${fuzzer} -seed=1 -runs=5000 -timeout=20 -malloc_limit_mb=64 -verbosity=0 -seed_inputs=${seeds})
  set_tests_properties(fuzz.${parser} PROPERTIES TIMEOUT 300 ENVIRONMENT "HEDDLE_FUZZ=${parser};ASAN_OPTIONS=detect_leaks=0")
endforeach()
