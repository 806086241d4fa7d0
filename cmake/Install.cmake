include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/heddle)

install(TARGETS heddle EXPORT heddle)
install(DIRECTORY include/heddle TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
set_target_properties(heddle PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(TARGET heddle_cli)
  install(TARGETS heddle_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(heddle_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  set_property(TARGET heddle_cli APPEND PROPERTY INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${bin_to_lib})
endif()

install(
  EXPORT heddle
  NAMESPACE heddle::
  FILE heddleTargets.cmake
  DESTINATION ${package_dir})
heddle_locate_libtorch(libtorch_prefix)
heddle_describe_libtorch(libtorch_description ${libtorch_prefix})
configure_file(cmake/heddleConfig.cmake.in package/heddleConfig.cmake @ONLY)
write_basic_package_version_file(package/heddleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/LibTorch.cmake ${PROJECT_BINARY_DIR}/package/heddleConfig.cmake
              ${PROJECT_BINARY_DIR}/package/heddleConfigVersion.cmake DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_GENERATOR "")
  include(CPack)
endif()
