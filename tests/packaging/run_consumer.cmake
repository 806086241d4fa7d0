# Takes consumer/ from scratch along one ROUTE. CMakeLists.txt passes the other variables.
cmake_minimum_required(VERSION 3.25)

function(run)
  execute_process(COMMAND ${ARGV} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
# Inside a git hook these would point the commands below at the developer's own repository.
foreach(variable GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE LD_LIBRARY_PATH)
  unset(ENV{${variable}})
endforeach()

if(NOT ROUTE MATCHES "^fetch_content")
  run(${CMAKE_CPACK_COMMAND} --config ${HEDDLE_BUILD}/CPackConfig.cmake -B ${WORK} -D CPACK_PACKAGE_FILE_NAME=prefix)
  file(ARCHIVE_EXTRACT INPUT ${WORK}/prefix.tar.gz DESTINATION ${WORK})
  file(REMOVE_RECURSE ${WORK}/_CPack_Packages) # The package must be relocatable.
  if(EXISTS ${HEDDLE_BUILD}/bin/heddle)
    set(runner ${WORK}/prefix/bin/heddle run)
  endif()
  set(route_option -Dheddle_ROOT=${WORK}/prefix)
else()
  # A commit of the working tree, so that changes are tested before they are committed.
  set(git git --git-dir=${WORK}/heddle.git --work-tree=${HEDDLE_SOURCE} -C ${HEDDLE_SOURCE})
  run(git init --quiet --bare --initial-branch=main ${WORK}/heddle.git)
  run(${git} add CMakeLists.txt bench cli cmake examples include src tests)
  run(${git} -c user.name=test -c user.email=test@example.invalid commit --quiet --no-verify --no-gpg-sign -m Snapshot)
  set(route_option -DHEDDLE_GIT_URL=file://${WORK}/heddle.git)
endif()

# No build type: that is CMake's default, and it compiles fastest. The lists go by environment, to stay whole.
set(ENV{CMAKE_CXX_COMPILER_LAUNCHER} "${LAUNCHER}")
cmake_path(CONVERT "${PREFIX_PATH}" TO_NATIVE_PATH_LIST prefix_path)
set(ENV{CMAKE_PREFIX_PATH} "${prefix_path}:$ENV{CMAKE_PREFIX_PATH}")
set(configure ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${WORK}/build -G ${GENERATOR}
              -DCMAKE_CXX_COMPILER=${COMPILER} ${route_option})
if(ROUTE STREQUAL "other_libtorch")
  include(${CMAKE_CURRENT_LIST_DIR}/other_libtorch.cmake)
else()
  run(${configure} -DTorch_DIR=${Torch_DIR})
endif()
if(ROUTE MATCHES "^(find_package|fetch_content)$")
  run(${CMAKE_COMMAND} --build ${WORK}/build --parallel 2)
  run(${runner} ${WORK}/build/consumer)
endif()
file(REMOVE_RECURSE ${WORK})
