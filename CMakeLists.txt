cmake_minimum_required(VERSION 3.24)
project(pyuqfast LANGUAGES CXX)

set(PYUQFAST_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
set(PYUQFAST_CUDA_ARCHITECTURES "" CACHE STRING "In place of the default list, such as 90-real")
option(PYUQFAST_WERROR "Fail on compiler warnings and on register spills" OFF)
option(PYUQFAST_SANITIZE "For tests: build with AddressSanitizer and UBSan" OFF)
option(PYUQFAST_EMULATE_AVX512 "For tests: build the AVX-512 kernels out of AVX2 instructions" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code between objects built for different instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-ffp-contract=fast>")
if(PYUQFAST_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()
if(PYUQFAST_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_C csrc/bindings/decoder.cpp csrc/bindings/module.cpp csrc/bindings/tree.cpp
                    csrc/cpu/decoder.cpp csrc/cpu/dispatch.cpp csrc/cpu/drafter.cpp
                    csrc/cpu/feed_forward.cpp csrc/cpu/gpu_plan.cpp csrc/cpu/history.cpp
                    csrc/cpu/levels.cpp csrc/cpu/mixers.cpp csrc/cpu/threads.cpp
                    csrc/cpu/tile_plan.cpp csrc/cpu/token_tree.cpp)
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})

# The vector code, once per instruction set, each time in a namespace of its own.
function(add_isa name lanes)
  add_library(cpu_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE PYUQFAST_ISA=${name} PYUQFAST_LANES=${lanes})
  target_compile_options(cpu_${name} PRIVATE ${ARGN})
  target_link_libraries(_C PRIVATE cpu_${name})
endfunction()

add_isa(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(PYUQFAST_EMULATE_AVX512)
    target_compile_definitions(_C PRIVATE PYUQFAST_EMULATE_AVX512)
    set(avx512 ${avx2})
    set(avx512_vnni ${avx2})
    set(avx512_bf16 ${avx2})
  else()
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(avx512_vnni ${avx512} -mavx512vnni)
    set(avx512_bf16 ${avx512_vnni} -mavx512bf16)
  endif()
  add_isa(avx2 8 ${avx2})
  add_isa(avx_vnni 8 ${avx2} -mavxvnni)
  add_isa(avx512bw 16 ${avx512})
  add_isa(avx512_vnni 16 ${avx512_vnni})
  add_isa(avx512_bf16 16 ${avx512_bf16} -DPYUQFAST_BF16_DOT)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon_dotprod 4 -march=armv8.2-a+dotprod)
endif()

if(PYUQFAST_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No working nvcc was found: building without the CUDA kernels")
    set(PYUQFAST_CUDA OFF)
  endif()
endif()

if(PYUQFAST_CUDA)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    message(FATAL_ERROR "pyuqfast needs nvcc 11.8 or newer. Set PYUQFAST_CUDA=OFF to do without.")
  endif()
  # The PTX lets the driver compile for any later GPU.
  set(architectures 75-real 80-real 89-real 90-real 80-virtual)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(INSERT architectures 4 100-real 120-real)
  endif()
  if(PYUQFAST_CUDA_ARCHITECTURES)
    set(architectures ${PYUQFAST_CUDA_ARCHITECTURES})
  endif()

  target_sources(_C PRIVATE csrc/cuda/launcher.cu)
  set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
                                      CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  # Keeps our copy of the runtime apart from torch's.
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
  # Flushing denormals makes exp2f one instruction.
  set(nvcc_options -lineinfo -ftz=true -Xptxas=-warn-spills,-warn-lmem-usage)
  if(PYUQFAST_WERROR)
    list(APPEND nvcc_options -Werror=all-warnings)
  endif()
  target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")

  list(TRANSFORM architectures REPLACE "^(.*)-virtual$" "compute_\\1")
  list(TRANSFORM architectures REPLACE "^([0-9]+[a-z]?)(-real)?$" "sm_\\1")
  list(JOIN architectures " " names)
  target_compile_definitions(_C PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:PYUQFAST_CUDA_ARCHITECTURES=\"${names}\">")
endif()

install(TARGETS _C LIBRARY DESTINATION pyuqfast)
