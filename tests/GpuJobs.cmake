# The stages of `./dev test-gpu`, as labels. Their jobs run in the order given here, and only under `ctest -C gpu`.
# Without a GPU the test device stands in, which rehearses the stages and says nothing about CUDA.
set(HEDDLE_TEST_GPUS 0 CACHE STRING "How many CUDA devices the tests may use")
if(HEDDLE_TEST_GPUS GREATER 0)
  set(device cuda)
else()
  set(device hostdev)
endif()

# NCCL refuses two ranks of one host on one GPU, so with one GPU they pose as two nodes.
if(HEDDLE_TEST_GPUS GREATER 1)
  set(nccl --ranks=2)
else()
  set(nccl TWO_NODES)
endif()
set(shared --ranks_per_device=2)

function(heddle_gpu_job stage name tests)
  heddle_suite(gpu.${stage}.${name} "${tests}" ONLY_IN gpu --accelerator=${device} ${ARGN})
  set_tests_properties(gpu.${stage}.${name} PROPERTIES LABELS gpu.${stage} FAIL_REGULAR_EXPRESSION "built without NCCL")
endfunction()

# With the benchmark's limit and two minutes to build, these limits add up to nine minutes.
heddle_gpu_job(parity ddp.1 "Parity.*:Precisions.*:Transformers.*" LIMIT 60)
heddle_gpu_job(parity compiled.1 "DeviceGraphs.*:CompiledSteps.*" LIMIT 60)
heddle_gpu_job(nccl ddp.2 "Parity.*:CompiledSteps.Take*" --strategy=ddp ${nccl} LIMIT 60)
heddle_gpu_job(nccl fsdp.2 "Parity.*" --strategy=fsdp ${nccl} LIMIT 90)

heddle_gpu_job(rest ddp.1 "")
heddle_gpu_job(rest ports.1 "Ports.*:Scripts.*")
heddle_gpu_job(rest checkpoint.fsdp.2.shared "CheckpointRanks.*" --strategy=fsdp ${shared})
heddle_gpu_job(rest tensor2.nccl "" --tensor_parallel=2 ${nccl})
heddle_gpu_job(rest ports.fsdp.2.nccl "Ports.*:Scripts.*" --strategy=fsdp ${nccl})
foreach(strategy ddp zero3 zero1 zero2 zero3_offload)
  if(HEDDLE_TEST_GPUS GREATER 1 OR strategy MATCHES "^(ddp|zero3)$")
    heddle_gpu_job(rest ${strategy}.2.nccl "" --strategy=${strategy} ${nccl})
  endif()
  heddle_gpu_job(rest ${strategy}.2.shared "" --strategy=${strategy} ${shared})
endforeach()
