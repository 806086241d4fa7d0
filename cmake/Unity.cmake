# heddle_unit(<target> <name> <source or glob>... [PLAIN] [OPTIONS <flag>...]) adds sources to a target, to be compiled
# as one file. Every file that includes LibTorch pays seconds to instantiate the same templates, however little it
# holds itself.
#
# A source belongs to the first unit of the target that names it, and globs reach into subfolders. PLAIN units do
# without the precompiled header. CMake's own unity builds cannot give a unit flags of its own.
function(heddle_unit target name)
  cmake_parse_arguments(PARSE_ARGV 2 unit PLAIN "" OPTIONS)
  set(sources)
  foreach(source ${unit_UNPARSED_ARGUMENTS})
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    if(source MATCHES "[*]")
      file(GLOB_RECURSE source CONFIGURE_DEPENDS ${source})
    endif()
    list(APPEND sources ${source})
  endforeach()
  get_property(taken TARGET ${target} PROPERTY HEDDLE_TAKEN)
  list(REMOVE_ITEM sources ${taken} "")
  set_property(TARGET ${target} APPEND PROPERTY HEDDLE_TAKEN ${sources})

  list(LENGTH sources count)
  if(count EQUAL 0)
    return()
  endif()
  if(HEDDLE_UNITY AND count GREATER 1)
    set(file ${CMAKE_CURRENT_BINARY_DIR}/${target}.units/${name}.cpp)
    heddle_write_unit(${file} ${sources})
    set(sources ${file})
    # GCC takes every included file for a header, where a member from an unnamed namespace would be a mistake.
    list(APPEND unit_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  target_sources(${target} PRIVATE ${sources})
  set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${unit_OPTIONS})
  if(unit_PLAIN)
    set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# heddle_write_unit(<file> <source>...) writes a file that includes the sources.
function(heddle_write_unit file)
  cmake_path(GET file PARENT_PATH folder)
  set(text "")
  foreach(source ${ARGN})
    file(RELATIVE_PATH source ${folder} ${source}) # Relative, so that ccache can share it between build trees.
    string(APPEND text "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  file(CONFIGURE OUTPUT ${file} CONTENT "${text}" @ONLY)
endfunction()
