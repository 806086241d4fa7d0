# For ./dev test-interop, whose tests are in Python.
add_executable(interop_driver EXCLUDE_FROM_ALL driver.cpp)
heddle_test_program(interop_driver)
target_link_libraries(interop_driver PRIVATE heddle_example_common)
