# Sets `has_compiler` to whether this machine has a compiler for the kernels.
#
# It only looks for the program. CMake's check_language() would also try it, and would take a
# compiler that is installed but broken for a missing one, where the user needs to see its error.

if(CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE)
  set(has_compiler TRUE)
  return()
endif()

if(NOT "$ENV{CXX}" STREQUAL "")
  get_filename_component(compiler "$ENV{CXX}" PROGRAM PROGRAM_ARGS compiler_arguments)
elseif(CMAKE_HOST_WIN32)
  # MSVC lacks vector extensions, and MinGW's GCC misaligns AVX registers on the stack.
  find_program(compiler NAMES clang++ NO_CACHE NO_CMAKE_SYSTEM_PATH)
  if(compiler)
    set(CMAKE_CXX_COMPILER "${compiler}")
  endif()
else()
  find_program(compiler NAMES c++ g++ clang++ NO_CACHE NO_CMAKE_SYSTEM_PATH)
endif()

set(has_compiler FALSE)
if(compiler AND EXISTS "${compiler}")
  set(has_compiler TRUE)
endif()

# Without Apple's developer tools, the compilers in /usr/bin only offer to install them.
if(CMAKE_HOST_APPLE AND compiler MATCHES "^/usr/bin/")
  execute_process(COMMAND xcode-select --print-path RESULT_VARIABLE lacks_tools OUTPUT_QUIET ERROR_QUIET)
  if(lacks_tools)
    set(has_compiler FALSE)
  endif()
endif()
