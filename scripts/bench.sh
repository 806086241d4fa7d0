# shellcheck shell=bash
# Runs the benchmark, with JAX, and with Python Fabric on the same version of LibTorch as the build.

libtorch_version() {
  local header=$libtorch/include/torch/headeronly/version.h
  [[ -f $header ]] || header=$libtorch/include/torch/csrc/api/include/torch/version.h
  awk '$1 == "#define" && $2 ~ /^TORCH_VERSION_(MAJOR|MINOR|PATCH)$/ { print $3 }' "$header" | paste -sd.
}

bench() {
  local version prefix script=run.py targets=(heddle_bench machine_bench) peers=()
  if [[ ${1:-} == strategies ]]; then
    script=strategies.py targets+=(memory_bench)
    shift
  elif [[ ${1:-} == tuning ]]; then
    script=tuning.py targets+=(overhead_bench)
    shift
  elif [[ ${1:-} == hosts ]]; then
    need ip "Install iproute2."
    script=hosts.py
    shift
  elif [[ ${1:-} == lora ]]; then
    local model folder
    build heddle_bench lora_bench
    prefix=$(hugging_face_environment)
    export PYTHONDONTWRITEBYTECODE=1
    export_language_model "$prefix/bin/python"
    exec "$prefix/bin/python" "$root/bench/lora.py" --binary "$build_dir/bin/heddle_bench" --model "$model" \
      --folder "$folder" "${@:2}"
  elif [[ ${1:-} == checkpoints ]]; then
    build checkpoint_bench
    exec "$build_dir/bin/checkpoint_bench" "${@:2}"
  elif [[ ${1:-} == growth ]]; then
    build growth_bench
    exec "$build_dir/bin/growth_bench" "${@:2}"
  elif [[ ${1:-} == threads ]]; then
    build threads_bench
    exec "$build_dir/bin/threads_bench" "${@:2}"
  fi
  build "${targets[@]}"
  version=$(libtorch_version)
  if [[ $(installer) == pip ]]; then
    prefix=$(environment bench "torch==$version" lightning==2.6.6 numpy)
  else
    prefix=$(environment bench "pytorch=$version" lightning=2.6.6 python=3.13)
  fi
  # In an environment of its own, as its libraries clash with PyTorch's.
  if [[ $script == run.py ]]; then peers=(--jax "$(environment jax jax==0.10.2 optax==0.2.8)/bin/python"); fi
  exec "$prefix/bin/python" "$root/bench/$script" --binary "$build_dir/bin/heddle_bench" "${peers[@]}" "$@"
}
