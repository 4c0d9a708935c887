cmake_minimum_required(VERSION 3.21)
project(fastconvlstm LANGUAGES NONE)

option(FASTCONVLSTM_WERROR "Treat warnings as errors" OFF)
option(FASTCONVLSTM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FASTCONVLSTM_EMULATE_AVX512 "Also build the AVX-512 tiles for AVX2, to test them" OFF)
set(FASTCONVLSTM_TARGETS "" CACHE STRING "Build only these instruction sets, for a quicker build")
option(FASTCONVLSTM_REQUIRE_KERNELS "Fail if there is no compiler" OFF)

include(cmake/find_compiler.cmake)
if(NOT has_compiler AND NOT FASTCONVLSTM_REQUIRE_KERNELS)
  message(WARNING "Found no C++ compiler, so the package is installed without its CPU kernels")
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions, which need GCC or Clang")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # It would mix code built for different targets.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
include_directories(SYSTEM third_party)
add_compile_options(-Wall -Wextra -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-ffp-contract=fast -fno-math-errno)
  add_compile_options(-fira-region=one)  # Or GCC spills a sum in the GEMM's innermost loop.
else()
  # With `fast`, Clang does not fuse a product that is used twice.
  add_compile_options(-ffp-contract=on -fno-math-errno)
  # Clang would take four vectors at a time, and leave shorter rows to a scalar loop.
  add_compile_options("SHELL:-mllvm -force-vector-interleave=1")
endif()
if(FASTCONVLSTM_WERROR)
  add_compile_options(-Werror)
endif()
if(FASTCONVLSTM_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# A file whose name ends in kernels.cpp is compiled once per target, and any other once.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/*kernels.cpp)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(REMOVE_ITEM host_sources ${kernel_sources})
pybind11_add_module(_native ${host_sources})

# Most of a binding's compile time is pybind11's own code, which this compiles only once.
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

# Call it from the least to the most preferred target.
function(add_kernel_target name vector_bytes registers)
  if(FASTCONVLSTM_TARGETS AND NOT name IN_LIST FASTCONVLSTM_TARGETS)
    return()
  endif()
  add_library(kernels_${name} OBJECT ${kernel_sources})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE
    FCL_TARGET=${name} FCL_VECTOR_BYTES=${vector_bytes} FCL_REGISTERS=${registers})
  target_link_libraries(_native PRIVATE kernels_${name})
  set(target_list "${target_list} X(${name})" PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(FASTCONVLSTM_EMULATE_AVX512)
    add_kernel_target(avx512_emulated 64 32 -mavx2 -mfma -O1)
  endif()
  add_kernel_target(baseline 16 16)
  add_kernel_target(avx2 32 16 -mavx2 -mfma)
  add_kernel_target(avx512 64 32 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
else()
  add_kernel_target(baseline 16 32)
endif()
file(CONFIGURE OUTPUT generated/target_list.h CONTENT "#define FCL_FOR_EACH_TARGET(X)${target_list}\n")
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

install(TARGETS _native LIBRARY DESTINATION fastconvlstm)
