# Runs COMPILE on the C++ of the README and the docs, as one file in WORK, with each block in a namespace of its own.
#
# A block whose first line is "// name.cpp" is a whole program, and comes before manual_context.h. Any other is a
# snippet: the body of a function that sees that header. A diff is read as its new side. If a snippet starts with a
# declaration, its lines down to the last "}" or "};" go outside the function.
cmake_minimum_required(VERSION 3.25)

get_filename_component(root ${CMAKE_CURRENT_LIST_DIR}/../.. ABSOLUTE)
file(GLOB_RECURSE pages ${root}/docs/*.md)
list(FILTER pages EXCLUDE REGEX "/api\\.md$") # the headers themselves
set(includes "")
set(programs "")
set(snippets "")
set(count 0)
foreach(page ${root}/README.md ${pages})
  file(READ ${page} text)
  set(rest "${text}")
  while(rest MATCHES "\n *```(cpp|diff)(\n.*)$")
    set(language ${CMAKE_MATCH_1})
    set(rest "${CMAKE_MATCH_2}")

    # The compiler's messages then name the page's own lines.
    string(FIND "${text}" "${rest}" start REVERSE)
    string(SUBSTRING "${text}" 0 ${start} before)
    string(REGEX MATCHALL "\n" newlines "${before}\n")
    list(LENGTH newlines line)
    math(EXPR count "${count} + 1")
    set(opening "#line ${line} \"${page}\"\nnamespace block${count} {")

    string(FIND "${rest}" "```" end)
    string(SUBSTRING "${rest}" 0 ${end} block)
    if(language STREQUAL "diff")
      string(REGEX REPLACE "\n-[^\n]*" "\n" block "${block}")
      string(REGEX REPLACE "\n[+ ]" "\n" block "${block}")
    endif()
    string(REGEX MATCHALL "\n#include <[^\n>]*>" headers "${block}")
    string(APPEND includes ${headers})
    string(REGEX REPLACE "\n#include[^\n]*" "\n" block "${block}")

    if(block MATCHES "^\n// [a-z0-9_]+\\.cpp\n")
      string(APPEND programs "${opening}${block}}\n")
      continue()
    endif()
    set(declarations "")
    if(block MATCHES "^\n+(struct|class|inline|template|int main)" AND block MATCHES "^(.*\n(}|inline [^\n]*)[^\n]*\n)(.*)$")
      set(declarations "${CMAKE_MATCH_1}")
      set(block "${CMAKE_MATCH_3}")
    endif()
    string(APPEND snippets "${opening}${declarations}auto run() {${block}}}\n")
  endwhile()
endforeach()
if(count EQUAL 0)
  message(FATAL_ERROR "The manual has no code.")
endif()
file(WRITE ${WORK}/manual.cpp
     "${includes}\n${programs}#include \"${CMAKE_CURRENT_LIST_DIR}/manual_context.h\"\n${snippets}")
# Inside a namespace, main is an ordinary function, which would have to return a value.
execute_process(COMMAND ${COMPILE} -Wno-return-type ${WORK}/manual.cpp COMMAND_ERROR_IS_FATAL ANY)
