# shellcheck shell=bash
# The cached environments that hold LibTorch and the tools: conda-forge's packages, else PyPI's in a venv.

on_mac() { [[ $OSTYPE == darwin* ]]; }

# The path need not exist, and the realpath of macOS refuses such a one.
absolute_path() {
  if ! on_mac; then
    realpath -m "$1"
  elif [[ $1 == /* ]]; then
    echo "$1"
  else
    echo "$PWD/$1"
  fi
}

cache_dir=$(absolute_path "${HEDDLE_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/heddle}")
torch_version=2.14.1
compiler= # set to replace the environment's

digest() { printf '%s\n' "$@" | if on_mac; then shasum -a 256; else sha256sum; fi | cut -c1-12; }

# Prints micromamba, mamba, conda or pip.
installer() {
  local name
  case ${HEDDLE_INSTALLER:-} in
    micromamba | mamba | conda)
      need "$HEDDLE_INSTALLER" "HEDDLE_INSTALLER asks for it."
      echo "$HEDDLE_INSTALLER"
      ;;
    pip) echo pip ;;
    "")
      for name in micromamba mamba conda; do
        if have $name; then echo $name && return; fi
      done
      echo pip
      ;;
    *) die "HEDDLE_INSTALLER is '$HEDDLE_INSTALLER'; it must be micromamba, mamba, conda or pip." ;;
  esac
}

# environment NAME PACKAGE...: prints the folder of an environment with those packages, creating it on first use.
# The folder is named after the package list, so a changed list never meets a stale environment.
environment() (
  local name=$1 tool prefix
  shift
  tool=$(installer) || exit
  prefix=$cache_dir/envs/$name-$(digest "$@")
  mkdir -p "$cache_dir/envs" || exit
  exec 9>"$prefix.lock"
  if have flock; then flock 9; fi

  if [[ ! -e $prefix/.complete ]]; then
    note "creating the $name environment with $tool (once): $*"
    rm -rf "$prefix"
    if [[ $tool == pip ]]; then
      need python3 "Install micromamba, mamba or conda, or Python 3.10 or later."
      python3 -m venv "$prefix" >&2 || die "python3 cannot create a venv. On Debian and Ubuntu, install python3-venv."
      "$prefix/bin/python" -m pip install --quiet "$@" >&2
    else
      # Not --quiet, which hides the reason for a failure too.
      "$tool" create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >"$prefix.log" 2>&1 ||
        { tail -n 40 "$prefix.log" >&2 && false; }
    fi || die "$tool could not install $*. Its own message is above."
    touch "$prefix/.complete"
  fi
  echo "$prefix"
)

# Prints the path of a clang++ that has libFuzzer and the sanitizers.
clang_with_runtimes() {
  local prefix
  prefix=$(environment fuzz clangxx=22 compiler-rt=22) && echo "$prefix/bin/clang++"
}

# Puts a compiler and CMake on PATH, and sets libtorch to the folder that holds share/cmake/Torch.
use_build_environment() {
  local tool prefix small_packages=(gtest=1.18 cli11=2 nlohmann_json=3 xxhash=0.8 zlib=1)
  tool=$(installer)
  if [[ -n ${HEDDLE_LIBTORCH:-} ]]; then
    libtorch=$(absolute_path "$HEDDLE_LIBTORCH")
    [[ -f $libtorch/share/cmake/Torch/TorchConfig.cmake ]] ||
      die "HEDDLE_LIBTORCH is '$HEDDLE_LIBTORCH', which has no share/cmake/Torch/TorchConfig.cmake." \
        "Point it at an unpacked LibTorch zip, a conda environment or site-packages/torch."
    need "${CXX:-c++}" "Install a C++20 compiler, or name one in CXX."
    need cmake "Install CMake 3.25 or later."
  elif [[ $tool == pip ]]; then
    need "${CXX:-c++}" "Install a C++20 compiler, or name one in CXX."
    prefix=$(environment build "torch==$torch_version" 'cmake>=3.25' ninja)
    libtorch=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch
    PATH=$prefix/bin:$PATH
  elif on_mac; then
    need "${CXX:-c++}" "Install Apple's compiler with xcode-select --install."
    prefix=$(environment build "libtorch=$torch_version" cmake=4 ninja ccache=4 "${small_packages[@]}")
    libtorch=$prefix
    PATH=$prefix/bin:$PATH
  else
    prefix=$(environment build "libtorch=$torch_version" cxx-compiler=2.0 gxx=15 cmake=4 ninja ccache=4 mold=2 \
      "${small_packages[@]}")
    libtorch=$prefix
    PATH=$prefix/bin:$PATH
    export CXX=$prefix/bin/g++ # Named c++, ccache would not know it for GCC, and would miss on precompiled headers.
  fi
  if [[ -n $compiler ]]; then export CXX=$compiler; fi
}
