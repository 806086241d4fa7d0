#!/usr/bin/env bash
# Builds Heddle and installs it into the package's prefix. rattler-build runs it, and sets the variables.
set -euo pipefail

read -ra compiler_options <<<"$CMAKE_ARGS"
cmake --preset release -G Ninja "${compiler_options[@]}" -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_INSTALL_LIBDIR=lib

version=$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' build/release/CMakeCache.txt)
if [[ $version != "$PKG_VERSION" ]]; then
  echo "conda/recipe.yaml has version $PKG_VERSION, but CMakeLists.txt has $version. Make them the same." >&2
  exit 1
fi

cmake --build --preset release --parallel "$CPU_COUNT" --target install
