# Needs root and the launchers, so ./dev test-cluster runs it and CTest does not.
add_executable(heddle_cluster_tests EXCLUDE_FROM_ALL hosts_test.cpp launchers_test.cpp two_hosts.cpp ../process/jobs.cpp
                                    ../process/running_program.cpp)
heddle_warnings(heddle_cluster_tests)
target_compile_features(heddle_cluster_tests PRIVATE cxx_std_20)
target_compile_options(heddle_cluster_tests PRIVATE -O0)
target_include_directories(heddle_cluster_tests PRIVATE .. ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
# It uses no tensors, but lint precompiles LibTorch with the flags that all targets share.
target_link_libraries(heddle_cluster_tests PRIVATE heddle::libtorch GTest::gmock GTest::gtest_main)
add_dependencies(heddle_cluster_tests heddle_cli heddle_scenarios heddle_trainer image_classifier)
