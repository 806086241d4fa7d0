add_executable(heddle_cli)
heddle_unit(heddle_cli cli *.cpp)
heddle_program(heddle_cli)
heddle_link_cli11(heddle_cli)
set_target_properties(heddle_cli PROPERTIES OUTPUT_NAME heddle)
target_include_directories(heddle_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)

if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  add_test(NAME Cli.RunsAProgramWithValidatedOptions COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/test.sh
                                                             $<TARGET_FILE:heddle_cli> ${PROJECT_VERSION})
endif()
