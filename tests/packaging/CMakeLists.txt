# Each test uses consumer/, a project that knows Heddle only as its users do. Further arguments go to add_test.
function(add_packaging_test name route)
  add_test(
    NAME Packaging.${name}
    COMMAND
      ${CMAKE_COMMAND} -DROUTE=${route} -DHEDDLE_SOURCE=${PROJECT_SOURCE_DIR} -DHEDDLE_BUILD=${PROJECT_BINARY_DIR}
      -DWORK=${CMAKE_CURRENT_BINARY_DIR}/${route} -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER}
      "-DLAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}" "-DPREFIX_PATH=${CMAKE_PREFIX_PATH}" -DTorch_DIR=${Torch_DIR} -P
      ${CMAKE_CURRENT_SOURCE_DIR}/run_consumer.cmake ${ARGN})
  set_tests_properties(Packaging.${name} PROPERTIES LABELS packaging TIMEOUT 1800)
endfunction()

add_packaging_test(FetchContentConfiguresHeddleFromAGitUrl fetch_content_configure)
if(APPLE) # The other tests run two ranks, or imitate a LibTorch for Linux.
  return()
endif()

if(HEDDLE_INSTALL)
  add_packaging_test(FindPackageLinksAnInstalledHeddle find_package)
  add_packaging_test(AnInstalledHeddleRefusesAnotherLibTorch other_libtorch)
endif()
# This one compiles the library a second time, so it waits for `ctest -C ci`.
add_packaging_test(FetchContentBuildsHeddleFromAGitUrl fetch_content CONFIGURATIONS ci)
set_tests_properties(Packaging.FetchContentBuildsHeddleFromAGitUrl PROPERTIES PROCESSORS 2)
