# shellcheck shell=bash
# CUDA: building against PyPI's wheels on any machine, and packing what a run on a GPU needs.

wheel_versions=(2.11.0 2.16.0) # the oldest that Heddle supports, and the newest release
offline_dir=$root/.offline

# fetch_small_dependencies FOLDER: as headers, sources and a C library, so that any compiler can use them.
fetch_small_dependencies() (
  local prefix
  [[ $(installer) != pip ]] || die "fetching the small dependencies needs micromamba, mamba or conda."
  need apt-get "GoogleTest's sources come from Debian or Ubuntu."
  prefix=$(environment headers cli11=2 nlohmann_json=3 xxhash=0.8 zlib=1)
  rm -rf "$1"
  mkdir -p "$1"/{include,lib,share/cmake}
  cd "$1" || exit
  cp -a "$prefix"/include/{CLI,nlohmann,xxhash.h,zlib.h,zconf.h} include
  cp -a "$prefix"/lib/libz.so* lib
  cp -a "$prefix"/share/cmake/{CLI11,nlohmann_json} share/cmake
  { apt-get download -qq googletest || { apt-get update -qq && apt-get download -qq googletest; }; } 2>/dev/null ||
    die "apt-get could not download googletest."
  dpkg --extract googletest_*.deb .
  rm googletest_*.deb
  touch .complete
)

use_small_dependencies() {
  extra_prefix=$1
  cmake_options+=(-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST="$1/usr/src/googletest")
}

use_cached_small_dependencies() {
  [[ -e $cache_dir/small-dependencies/.complete ]] || fetch_small_dependencies "$cache_dir/small-dependencies"
  use_small_dependencies "$cache_dir/small-dependencies"
}

fetch_offline() {
  fetch_small_dependencies "$offline_dir"
  python3 -m pip install --quiet --no-deps --no-compile --target "$offline_dir/python" lightning==2.6.6 \
    lightning-utilities torchmetrics packaging pyyaml tqdm
  note "$offline_dir has what ./dev test-gpu needs beside PyTorch. Copy it along with the checkout."
}

# CMake must refuse an nccl.h of another version than LibTorch's.
check_nccl_header_is_matched() {
  local folder=$build_dir/other-nccl output
  mkdir -p "$folder"
  printf '#define NCCL_MAJOR 2\n#define NCCL_MINOR 7\n' >"$folder/nccl.h"
  if output=$(cmake --fresh -S "$root" -B "$folder/build" -DCMAKE_PREFIX_PATH="$libtorch" \
    -DHEDDLE_DIR_OF_nccl_h="$folder" 2>&1) || [[ $output != *"is of NCCL 2.7, but LibTorch needs 2."* ]]; then
    die "CMake did not refuse the header of NCCL 2.7: $output"
  fi
}

# Unoptimised, which compiles in half the time and inlines no missing symbol away.
check_wheel() {
  local report
  torch_version=$1
  build_dir+=-wheel-$1
  cmake_options+=("-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG")
  if [[ $(installer) != pip ]]; then
    use_cached_small_dependencies
    PATH=$(environment speed ccache=4 mold=2)/bin:$PATH
  fi
  use_lint_environment
  unset HEDDLE_LIBTORCH
  HEDDLE_INSTALLER=pip
  build "$2"
  report=$("$build_dir/bin/heddle" doctor)
  echo "$report"
  grep -q '^NCCL  *built in' <<<"$report" || die "the build against torch $1 has no NCCL."
  check_nccl_header_is_matched
  (cd "$root" && "$tools/python" scripts/tidy.py --tools "$tools" --build "$build_dir" --libtorch "$libtorch" \
    --cache "$cache_dir/tidy" src/comm/nccl/present.cpp src/device/cuda_graph/present.cpp)
  [[ $2 != all ]] || run_tests
}

check_cuda() {
  local target=all version
  if [[ ${1:-} == --library ]]; then target=heddle_cli && shift; fi
  (($# > 0)) || set -- "${wheel_versions[@]}"
  for version in "$@"; do (check_wheel "$version" "$target"); done
}
