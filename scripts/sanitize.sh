# shellcheck shell=bash
# The tests under clang's sanitizers, each kind in a build tree of its own.

sanitize() {
  local kind=${1:-} flags targets=(heddle_tests guest_programs) selection
  shift || true
  case $kind in
    address)
      flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
      targets+=(example_tests)
      selection=(--exclude-regex '^(Packaging|compile|fuzz|typo)\.')
      ;;
    thread)
      flags=-fsanitize=thread
      selection=(--label-regex threads)
      export OMP_NUM_THREADS=1
      ;;
    *) die "sanitize takes 'address' or 'thread', then ctest's arguments." ;;
  esac
  [[ $(installer) != pip ]] || die "the sanitizers' clang comes from conda-forge. Install micromamba, mamba or conda."
  compiler=$(clang_with_runtimes)
  # Archer tells ThreadSanitizer of OpenMP's barriers. conda-forge renames it so that it is not loaded by default.
  if [[ $kind == thread ]]; then export OMP_TOOL_LIBRARIES=${compiler%/bin/*}/lib/libarcher.so.bak; fi
  build_dir+=-$kind
  cmake_options+=("-DCMAKE_CXX_FLAGS_RELEASE=-O0 -gline-tables-only -Xclang -fno-pch-timestamp $flags")
  # LibTorch's registries are never freed, and some tests crash a rank or run out of memory on purpose.
  local common=handle_segv=0:allocator_may_return_null=1
  export ASAN_OPTIONS=$common:detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
  export TSAN_OPTIONS=$common:halt_on_error=1:ignore_noninstrumented_modules=1
  build "${targets[@]}"
  run_ctest -C full "${selection[@]}" "$@"
}
