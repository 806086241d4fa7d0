# Needs root and the launchers, so ./dev test-cluster runs it and CTest does not.
add_executable(heddle_cluster_tests EXCLUDE_FROM_ALL)
heddle_unit(heddle_cluster_tests cluster *.cpp PLAIN)
heddle_test_program(heddle_cluster_tests)
target_link_libraries(heddle_cluster_tests PRIVATE heddle_test_jobs GTest::gtest_main)
add_dependencies(heddle_cluster_tests heddle_cli heddle_scenarios heddle_trainer image_classifier)
