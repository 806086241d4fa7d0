# For ./dev test-interop, whose tests are in Python.
add_executable(interop_driver EXCLUDE_FROM_ALL driver.cpp)
add_executable(exported_driver EXCLUDE_FROM_ALL exported_driver.cpp)
foreach(program interop_driver exported_driver)
  heddle_test_program(${program})
  target_link_libraries(${program} PRIVATE heddle_example_common)
endforeach()
