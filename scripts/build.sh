# shellcheck shell=bash
# Configures, builds and tests in a build tree outside the checkout.

build_dir=$(absolute_path "${HEDDLE_BUILD_DIR:-$cache_dir/build/$(basename "$root")-$(digest "$root")}")

# macOS has bash 3.2, where set -u takes an empty array for an unset one. Hence the odd expansions of this one.
cmake_options=()
extra_prefix=

# Compiling against LibTorch takes up to 2 GiB per file, so memory can be scarcer than cores.
job_count() {
  local cores by_memory
  if on_mac; then
    cores=$(sysctl -n hw.ncpu)
    by_memory=$(($(sysctl -n hw.memsize) >> 31))
  else
    cores=$(env -u OMP_NUM_THREADS nproc)
    by_memory=$(awk '/^MemTotal/ { print int($2 / 2097152) }' /proc/meminfo)
  fi
  echo "${HEDDLE_JOBS:-$((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))}"
}

use_ccache() {
  CMAKE_CXX_COMPILER_LAUNCHER=$(command -v ccache)
  export CMAKE_CXX_COMPILER_LAUNCHER
  export CCACHE_DIR=$cache_dir/ccache
  export CCACHE_BASEDIR=$build_dir
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

configure() {
  use_build_environment
  if have ccache; then use_ccache; fi
  if have ninja; then export CMAKE_GENERATOR=Ninja; fi

  # CMake cannot change a tree's compiler, generator or LibTorch, so a change in any of them starts it afresh.
  local settings stamp=$build_dir/.settings
  settings=$(digest "$root" "$libtorch" "${CXX:-}" "${CMAKE_GENERATOR:-}" \
    "${cmake_options[*]:-}" "$(cat "$root/CMakePresets.json")")
  [[ -f $stamp && $(<"$stamp") == "$settings" ]] && return

  # CMake sees the checkout through a link inside the build tree. Every path that ccache hashes is then the same
  # relative to that tree, wherever the checkout and the tree are.
  mkdir -p "$build_dir"
  ln -sfn "$root" "$build_dir/source"
  # ccache would take an old precompiled header for an input of the new one.
  find "$build_dir" -name 'cmake_pch.hxx.[gp]ch' -delete
  cmake --fresh --preset dev -S "$build_dir/source" -B "$build_dir" ${cmake_options[@]+"${cmake_options[@]}"} \
    -DCMAKE_PREFIX_PATH="$libtorch${extra_prefix:+;$extra_prefix}" >&2
  echo "$settings" >"$stamp"
}

# Their compiler is a download of its own, so only a build that includes the fuzzers asks for it.
configure_fuzzers() {
  local clang=${HEDDLE_FUZZ_COMPILER:-}
  if [[ -z $clang && -z ${HEDDLE_LIBTORCH:-} && $(installer) != pip ]]; then clang=$(clang_with_runtimes); fi
  grep -qxF "HEDDLE_FUZZ_COMPILER:FILEPATH=$clang" "$build_dir/CMakeCache.txt" ||
    cmake "$build_dir" --log-level=ERROR -DHEDDLE_FUZZ_COMPILER:FILEPATH="$clang" >&2
}

build() {
  configure
  if ! on_mac && [[ " ${*:-all} " =~ \ (all|fuzzers|test_programs)\  ]]; then configure_fuzzers; fi
  cmake --build "$build_dir" --parallel "$(job_count)" --target "${@:-all}" >&2
}

run_ctest() {
  # Tests start several ranks each, so two at a time already fill a small machine.
  ctest --test-dir "$build_dir" --parallel 2 --output-on-failure --no-tests=error "$@"
}

run_tests() {
  build test_programs
  run_ctest "$@"
}
