# shellcheck shell=bash
# macOS: building for Apple Silicon on Linux, with zig's clang, C++ library and linker. Nothing that it builds is run.

# Prints the folder of LibTorch in PyPI's wheel for macOS. $1 is a Python that has pip.
macos_libtorch() {
  local folder=$cache_dir/envs/macos-torch-$torch_version
  if [[ ! -e $folder/.complete ]]; then
    note "fetching torch $torch_version for macOS (once)"
    rm -rf "$folder"
    "$1" -m pip install --quiet --no-deps --no-compile --only-binary=:all: --platform macosx_14_0_arm64 \
      --python-version 3.13 --target "$folder" "torch==$torch_version" >&2 ||
      die "pip could not fetch it. Its own message is above."
    touch "$folder/.complete"
  fi
  echo "$folder/torch"
}

# A Mach-O file starts with four 32-bit words: the format, the CPU, its variant and the kind of file.
is_macos_program() { [[ $(od -An -tx4 -N16 "$1") == " feedfacf 0100000c 00000000 00000002" ]]; }

# Unoptimised, which compiles in half the time and inlines no missing symbol away.
check_macos() {
  local zig host_tools program
  ! on_mac || die "check-macos is for Linux. On a Mac, run ./dev test."
  use_cached_small_dependencies
  zig=$(HEDDLE_INSTALLER=pip environment zig ziglang==0.17.1)
  host_tools=$(environment macos-tools cmake=4 ninja ccache=4)
  HEDDLE_LIBTORCH=$(macos_libtorch "$zig/bin/python")
  PATH=$host_tools/bin:$("$zig/bin/python" -c 'import ziglang; print(ziglang.__path__[0])'):$PATH
  export ZIG_GLOBAL_CACHE_DIR=$cache_dir/zig ZIG_LOCAL_CACHE_DIR=$cache_dir/zig
  export CXX=$root/cmake/macos/clang++
  build_dir+=-macos
  cmake_options+=(--toolchain "$root/cmake/macos/Toolchain.cmake" "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG")

  configure
  cmake --build "$build_dir" --parallel "$(job_count)" --target heddle_cli iris "$@" >&2
  for program in heddle iris; do
    is_macos_program "$build_dir/bin/$program" || die "$build_dir/bin/$program is not an arm64 Mach-O executable."
  done
  note "heddle and iris in $build_dir/bin are arm64 Mach-O executables. They have not been run."
}
