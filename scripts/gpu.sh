# shellcheck shell=bash
# The tests on a GPU, in stages. The most telling come first, and only one job is on the GPU at a time, so a run that
# is cut short has still said something. tests/GpuJobs.cmake lists the jobs.

gpu_stages=(parity nccl bench rest)
gpu_bench_seconds=150

# Builds against the LibTorch inside a Python's PyTorch.
use_gpu() {
  local gpus
  gpus=$("$1" -c 'import torch; print(torch.cuda.device_count())' 2>/dev/null) ||
    die "$1 cannot import torch. Name one that has a CUDA build of PyTorch in HEDDLE_PYTHON."
  ((gpus > 0)) || die "PyTorch sees no GPU on this machine. ./dev check-cuda does what can be done without one."
  HEDDLE_LIBTORCH=$("$1" -c 'import torch; print(torch.__path__[0])')
  build_dir+=-gpu
  cmake_options+=(-DHEDDLE_WERROR=OFF -DHEDDLE_TEST_GPUS="$gpus")
  if [[ -e $offline_dir/.complete ]]; then use_small_dependencies "$offline_dir"; fi
}

# before DEADLINE NAME COMMAND...: the deadline is a value of SECONDS.
before() {
  local left=$(($1 - SECONDS)) status=124
  if ((left > 0)); then timeout --kill-after=5 "$left" "${@:3}" </dev/null && return || status=$?; fi
  if ((status == 124)); then note "OVERRUN: $2 did not finish in the stage's $gpu_bench_seconds s"; fi
  return "$status"
}

# One workload at a time, so that each table is printed when it is ready. A rehearsal has no Python.
bench_on_gpu() {
  local python=$1 deadline=$((SECONDS + gpu_bench_seconds)) status=0 workload
  before $deadline device_benchmark "$build_dir/bin/device_benchmark" --models mlp --precisions 32-true bf16-mixed \
    --seconds 0.3 || status=1
  for workload in ${python:+mlp sac iris gpt resnet50}; do
    PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$offline_dir/python before $deadline "$workload" "$python" \
      "$root/bench/run.py" --binary "$build_dir/bin/heddle_bench" --accelerator cuda --ranks 1 --rounds 1 \
      --turns 3 --workloads "$workload" || status=1
  done
  return "$status"
}

run_gpu_stage() {
  local stage=$1 python=$2 status=0
  if [[ $stage == bench ]]; then
    bench_on_gpu "$python"
    return
  fi
  # ctest would start with the jobs that failed or were slow last time.
  rm -f "$build_dir/Testing/Temporary/CTestCostData.txt"
  run_ctest -C gpu --label-regex "^gpu\.$stage\$" --parallel 1 --no-label-summary "${@:3}" || status=1
  if [[ $stage == rest && -n $python ]]; then
    "$build_dir/bin/device_benchmark" --precisions 32-true bf16-mixed --seconds 0.3 || status=1
  fi
  return "$status"
}

test_gpu() {
  local python=${HEDDLE_PYTHON:-python3} stages=() targets=() results=() stage start result status=0
  while (($# > 0)); do
    if [[ $1 == --rehearse ]]; then
      python=
    elif [[ $1 == -* ]]; then
      break
    else
      [[ " ${gpu_stages[*]} " == *" $1 "* ]] || die "test-gpu has no stage '$1'. It has: ${gpu_stages[*]}."
      stages+=("$1")
    fi
    shift
  done
  ((${#stages[@]} > 0)) || stages=("${gpu_stages[@]}")

  if [[ -n $python ]]; then use_gpu "$python"; else note "rehearsing on the test device; this says nothing about CUDA"; fi
  [[ ${stages[*]} == bench ]] || targets+=(heddle_tests)
  [[ ${stages[*]} != *bench* && ${stages[*]} != *rest* ]] || targets+=(device_benchmark ${python:+heddle_bench})
  build "${targets[@]}"
  note "built after $SECONDS s"

  for stage in "${stages[@]}"; do
    start=$SECONDS result=passed
    run_gpu_stage "$stage" "$python" "$@" || result=FAILED status=1
    results+=("$stage $result in $((SECONDS - start)) s")
    note "stage ${results[-1]}"
  done
  printf '%s\n' "${results[@]}"
  return "$status"
}
