# shellcheck shell=bash
# What `./dev test` only samples: every job of the matrix, and the fault tests at full length.

soak() {
  local status=0
  build heddle_tests
  # Arguments are GoogleTest's, and choose among the fault tests.
  if (($# == 0)); then run_ctest -C full --label-regex matrix || status=$?; fi
  HEDDLE_SOAK=1 "$build_dir/bin/heddle_tests" --gtest_filter='Process*Soak*' "$@" || status=$?
  return "$status"
}
