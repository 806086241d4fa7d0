# Heddle as a conda package, for rattler-build. `./dev package` builds and tests it.
schema_version: 1

package:
  name: heddle
  version: "0.2.0" # build.sh checks it against CMakeLists.txt.

source:
  path: ..

build:
  number: 0
  skip: not linux
  script:
    file: build.sh
    # rattler-build hides the caller's variables from the script. These let it use ccache.
    env:
      CMAKE_CXX_COMPILER_LAUNCHER: ${{ env.get("CMAKE_CXX_COMPILER_LAUNCHER", default="") }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
      CCACHE_SLOPPINESS: ${{ env.get("CCACHE_SLOPPINESS", default="") }}
      CCACHE_COMPILERTYPE: gcc # ccache cannot tell from the name c++, and would miss on the precompiled header.

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake 4.*
    - ninja
  host:
    - libtorch ==${{ libtorch }} cpu_*
    - cli11 2.*
    - nlohmann_json 3.*
    - xxhash 0.8.*
  run:
    # LibTorch has no stable C++ ABI, so find_package(heddle) refuses even another build of the same version.
    - ${{ pin_compatible("libtorch", exact=True) }}
  ignore_run_exports:
    from_package: [xxhash] # Only its header is used.

tests:
  # In a new environment, as a user would: the program trains on two ranks, and fails unless both took part.
  - script:
      - cmake -S tests/packaging/consumer -B build
      - cmake --build build
      - timeout 120 build/consumer
      - timeout 120 heddle run build/consumer
    files:
      source: [tests/packaging/consumer/]
    requirements:
      run: [cxx-compiler, cmake, make]

about:
  summary: Scales a hand-written LibTorch training loop
  license: Apache-2.0
  license_file: LICENSE
