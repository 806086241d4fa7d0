heddle_require(zlib)

add_library(heddle_example_common STATIC)
heddle_unit(heddle_example_common common common/*.cpp)
heddle_program(heddle_example_common)
target_include_directories(heddle_example_common PUBLIC .)
target_link_libraries(heddle_example_common PRIVATE ZLIB::ZLIB)

foreach(example iris image_classifier multi_task gpt finetune gan ppo embedded device_benchmark)
  add_executable(${example} ${example}.cpp)
  heddle_program(${example})
  target_link_libraries(${example} PRIVATE heddle_example_common)
  heddle_link_cli11(${example})
endforeach()
