# Configures consumer/ against stand-ins for other LibTorches. run_consumer.cmake includes it.
get_filename_component(real ${Torch_DIR}/../../.. ABSOLUTE)

# Makes ${WORK}/<name>, a LibTorch that differs from the real one only in its folder.
function(copy_libtorch name)
  file(COPY ${real}/share/cmake/Torch ${real}/share/cmake/Caffe2 DESTINATION ${WORK}/${name}/share/cmake)
  file(CREATE_LINK ${real}/include ${WORK}/${name}/include SYMBOLIC)
  file(MAKE_DIRECTORY ${WORK}/${name}/lib)
  file(GLOB libraries RELATIVE ${real} ${real}/lib/*)
  foreach(library ${libraries})
    file(CREATE_LINK ${real}/${library} ${WORK}/${name}/${library} SYMBOLIC)
  endforeach()
endfunction()

function(expect_refusal pattern)
  execute_process(COMMAND ${configure} --fresh ${ARGN} RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
  string(REGEX REPLACE "[ \n]+" " " message "${errors}")
  if(status EQUAL 0 OR NOT message MATCHES "was built against LibTorch 2[.].*this project uses ${pattern}.*build Heddle again")
    message(FATAL_ERROR "With ${ARGN}, no refusal says \"${pattern}\":\n${errors}")
  endif()
endfunction()

copy_libtorch(moved)
run(${configure} -DTorch_DIR=${WORK}/moved/share/cmake/Torch)

copy_libtorch(newer)
file(WRITE ${WORK}/newer/share/cmake/Torch/TorchConfigVersion.cmake "set(PACKAGE_VERSION \"2.99.0\")\n")
expect_refusal("LibTorch 2.99.0 .*/newer" -DTorch_DIR=${WORK}/newer/share/cmake/Torch)

copy_libtorch(rebuilt)
file(REMOVE ${WORK}/rebuilt/lib/libtorch_cpu.so) # Writing through the link would overwrite the real one.
file(WRITE ${WORK}/rebuilt/lib/libtorch_cpu.so "other")
expect_refusal("LibTorch .* has 5 bytes.*/rebuilt" -DTorch_DIR=${WORK}/rebuilt/share/cmake/Torch)

# The project has found a LibTorch of its own before it looks for Heddle.
file(WRITE ${WORK}/own_torch.cmake "add_library(torch SHARED IMPORTED)
set_target_properties(torch PROPERTIES IMPORTED_LOCATION ${WORK}/newer/lib/libtorch.so)\n")
expect_refusal("LibTorch 2.99.0 " -DTorch_DIR=${Torch_DIR} -DCMAKE_PROJECT_INCLUDE=${WORK}/own_torch.cmake)
