# Builds for Apple Silicon on Linux, for `./dev check-macos`. zig must be on PATH.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)

find_program(zig zig REQUIRED)
set(CMAKE_CXX_COMPILER ${CMAKE_CURRENT_LIST_DIR}/clang++)
set(CMAKE_C_COMPILER ${zig} cc -target aarch64-macos.14.0) # GoogleTest asks for one, and compiles nothing with it.
set(CMAKE_CXX_ARCHIVE_CREATE "\"${zig}\" ar --format=darwin qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL /bin/false) # CMake insists on it, but only installing would run it.

# The host's headers and libraries are for Linux, so only CMAKE_PREFIX_PATH is searched.
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
set(CMAKE_IGNORE_PREFIX_PATH /usr /usr/local /)
set(ZLIB_LIBRARY ${CMAKE_CURRENT_LIST_DIR}/libz.tbd)
