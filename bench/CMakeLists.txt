foreach(program heddle_bench lora_bench machine_bench memory_bench overhead_bench checkpoint_bench growth_bench
                threads_bench)
  add_executable(${program} ${program}.cpp)
  heddle_program(${program})
  target_link_libraries(${program} PRIVATE heddle_example_common)
  heddle_link_cli11(${program})
endforeach()
target_include_directories(overhead_bench PRIVATE ${PROJECT_SOURCE_DIR}/src)
