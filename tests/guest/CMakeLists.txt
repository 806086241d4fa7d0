# A plain C host, and the plug-in that it trains with.
add_library(guest_plugin MODULE plugin.cpp)
heddle_program(guest_plugin)
set_target_properties(guest_plugin PROPERTIES DEFINE_SYMBOL "") # The precompiled header would lack it.
target_include_directories(guest_plugin PRIVATE ${PROJECT_SOURCE_DIR}/examples)

# The C++ compiler's driver compiles C too. So the host gets the same sanitizer, and the project needs no second compiler.
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS_${build_type}}")
set(cxx_library -Wl,--as-needed) # which leaves it out
if(flags MATCHES "-fsanitize=address")
  set(cxx_library -Wl,--no-as-needed) # AddressSanitizer looks for __cxa_throw once, when the program starts
endif()
set(host ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/guest_host)
add_custom_command(
  OUTPUT ${host}
  COMMAND ${CMAKE_CXX_COMPILER} -x c -std=c11 -Wall -Wextra $<$<BOOL:${HEDDLE_WERROR}>:-Werror> ${flags}
          ${CMAKE_CURRENT_SOURCE_DIR}/host.c -pthread ${cxx_library} -ldl -o ${host}
  DEPENDS host.c
  COMMAND_EXPAND_LISTS VERBATIM)
add_custom_target(guest_programs ALL DEPENDS ${host} guest_plugin)
add_dependencies(test_programs guest_programs)

add_test(NAME guest.plugin COMMAND ${host} $<TARGET_FILE:guest_plugin>)
# The stacks that glibc keeps for reuse hold on to thread-local memory, which would blur the search for leaks.
set_tests_properties(guest.plugin PROPERTIES TIMEOUT 300 LABELS threads ENVIRONMENT
                                             GLIBC_TUNABLES=glibc.pthread.stack_cache_size=0)
