# What recipe.yaml is built with. `./dev package --variant libtorch=2.13.0` overrides a line.
libtorch: ["2.14.1"]
cxx_compiler: [gxx]
cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.34"] # Heddle needs glibc 2.29, and this is the next that conda-forge has.
