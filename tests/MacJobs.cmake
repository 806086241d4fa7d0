# The jobs of `./dev test` on macOS, where a job of processes has one rank. They run on the CPU.
heddle_suite(unit "Unit*")
foreach(strategy ddp zero1 zero2 zero3)
  heddle_suite(${strategy}.1.shm "" --strategy=${strategy})
endforeach()
heddle_suite(ports.ddp.1.shm "Ports.*:Scripts.*" --strategy=ddp)

add_subdirectory(checkpoint)
add_subdirectory(compile)
add_subdirectory(examples)
add_subdirectory(packaging)
