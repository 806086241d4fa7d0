heddle_require(GoogleTest)
heddle_require(json)
include(Jobs.cmake)

add_library(heddle_test_jobs OBJECT)
heddle_unit(heddle_test_jobs jobs process/jobs.cpp process/running_program.cpp)
heddle_test_program(heddle_test_jobs)
foreach(program scenarios trainer)
  add_executable(heddle_${program} process/${program}.cpp)
  heddle_test_program(heddle_${program})
endforeach()

add_executable(heddle_tests)
heddle_test_program(heddle_tests)
heddle_unit(heddle_tests support support/*.cpp)
set(HEDDLE_TEST_FILES . CACHE STRING "A regular expression for the files of heddle_tests to compile")
foreach(folder ranks unit loop process checkpoint guest)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  list(FILTER sources INCLUDE REGEX "${HEDDLE_TEST_FILES}")
  if(APPLE) # These start several ranks, or read /proc.
    list(FILTER sources EXCLUDE REGEX "/(process/[a-z_]+|checkpoint/(process|layouts))_test.cpp$")
  endif()
  heddle_unit(heddle_tests ${folder} ${sources})
endforeach()
target_link_libraries(heddle_tests PRIVATE heddle_test_jobs nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
set_target_properties(heddle_tests PROPERTIES ENABLE_EXPORTS ON DEFINE_SYMBOL "") # An overrun's report names functions.
add_dependencies(heddle_tests heddle_cli)

# What the tests run, which leaves out most benchmarks.
add_custom_target(test_programs)
add_dependencies(test_programs heddle_tests example_tests)

heddle_suite(guest "Guest*")
heddle_suite(guest.accelerator "Guest*" --accelerator=hostdev)

if(APPLE)
  include(MacJobs.cmake)
  return()
endif()

add_dependencies(heddle_tests heddle_scenarios heddle_trainer iris)
heddle_suite(unit "Unit*")
heddle_suite(launch.shm "ProcessLaunch.*")
heddle_suite(launch.gloo "ProcessLaunch.*" GLOO)
heddle_suite(supervision "ProcessSupervision.*")
heddle_suite(faults "ProcessFault.*")
heddle_suite(faults.signals "ProcessFaultSoak.*")
heddle_suite(rendezvous "ProcessRendezvous.*")
heddle_suite(run "ProcessRun.*:ProcessPreemption.*:ProcessRestartSoak.*")
heddle_suite(signals "ProcessSignals.*")
heddle_suite(either_launch "ProcessEitherLaunch.*")
heddle_suite(logging "ProcessLogging.*:ProcessProfile.*")

# The jobs of the matrix that `./dev test` runs; `./dev soak` runs them all. Here each strategy meets one rank, an even
# and an odd number of them, the CPU and the test device. Whole jobs over Gloo are slow, so it has the two suites below.
set(pairwise
    ddp.1.shm ddp.2.accelerator ddp.4.shm
    zero1.1.shm zero1_offload.2.accelerator zero1.3.shm
    zero2.1.shm zero2.2.accelerator zero2.3.shm
    zero3.1.shm zero3.2.accelerator zero3.3.shm zero3.4.shm.shard2
    ddp.2.accelerator.tensor2 zero3.4.shm.tensor2 zero3.3.gloo.tensor3
    ports.ddp.1.shm ports.ddp.3.shm ports.fsdp.3.shm)

set(over_gloo "Collectives.*:Disagreement.*:Backend.*:Backward.*:ShardedMemory.*:Rounds.*Transfer*:OutOfMemoryInBackward.Twice*")
heddle_suite(collectives.ddp.3.gloo ${over_gloo} GLOO --ranks=3)
heddle_suite(collectives.fsdp.2.gloo ${over_gloo} GLOO --ranks=2 --strategy=fsdp)

foreach(strategy ddp zero1 zero2 zero3)
  foreach(ranks 1 2 3 4)
    heddle_job(${strategy} ${ranks} shm)
  endforeach()
  heddle_job(${strategy} 2 accelerator)
  heddle_job(${strategy} 4 shm TENSOR 2)
endforeach()
foreach(strategy zero1 zero2 zero3)
  heddle_job(${strategy}_offload 2 accelerator)
  heddle_job(${strategy} 4 shm SHARD 2)
endforeach()
heddle_job(ddp 2 gloo)
heddle_job(ddp 3 gloo)
heddle_job(zero3 2 gloo)
heddle_job(ddp 2 accelerator TENSOR 2)
heddle_job(zero3 3 gloo TENSOR 3)
heddle_job(ddp 1 shm PORTS)
foreach(strategy ddp zero1 zero2 fsdp)
  heddle_job(${strategy} 3 shm PORTS)
endforeach()
foreach(name ${pairwise})
  if(NOT TEST ${name})
    message(FATAL_ERROR "The matrix has no job ${name}.")
  endif()
endforeach()

include(GpuJobs.cmake)
heddle_suite(overrun "Precisions.Learn*" LIMIT 8 ONLY_IN ci --ranks=2 --gtest_repeat=-1)
set_tests_properties(overrun PROPERTIES PASS_REGULAR_EXPRESSION "OVERRUN: rank 1 [^\n]*\n  main thread:\n    [a-z_]")

add_subdirectory(checkpoint)
add_subdirectory(cluster)
add_subdirectory(compile)
add_subdirectory(examples)
add_subdirectory(guest)
add_subdirectory(packaging)

# Between them, these start every thread that Heddle has. `./dev sanitize thread` runs them.
set_property(TEST unit guest guest.accelerator logging supervision faults rendezvous ddp.2.shm ddp.2.gloo zero3.2.accelerator APPEND
             PROPERTY LABELS threads)
