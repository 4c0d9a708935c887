cmake_minimum_required(VERSION 3.18)
project(fastconvlstm LANGUAGES CXX)

option(FASTCONVLSTM_WERROR "Treat warnings as errors" OFF)
option(FASTCONVLSTM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FASTCONVLSTM_EMULATE_AVX512 "Also build the AVX-512 tiles for AVX2, to test them" OFF)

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
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-fira-region=one)  # Or GCC spills a sum in the product's innermost loop.
endif()
if(FASTCONVLSTM_WERROR)
  add_compile_options(-Werror)
endif()
if(FASTCONVLSTM_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# Each op's kernels.cpp is compiled once per target; all other sources are compiled once.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/*/kernels.cpp)
file(GLOB host_sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/kernels\\.cpp$")
pybind11_add_module(_native ${host_sources})

function(add_kernel_target name vector_bytes registers)
  add_library(kernels_${name} OBJECT ${kernel_sources})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE
    FCL_TARGET=${name} FCL_VECTOR_BYTES=${vector_bytes} FCL_REGISTERS=${registers})
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(_native PRIVATE FCL_HAS_${upper_name})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_target(baseline 16 16)
  add_kernel_target(avx2 32 16 -mavx2 -mfma)
  add_kernel_target(avx512 64 32 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  if(FASTCONVLSTM_EMULATE_AVX512)
    add_kernel_target(avx512_emulated 64 32 -mavx2 -mfma -O1)
  endif()
else()
  add_kernel_target(baseline 16 32)
endif()

install(TARGETS _native LIBRARY DESTINATION fastconvlstm)
