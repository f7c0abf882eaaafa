cmake_minimum_required(VERSION 3.24)
project(paddle_fused_vit LANGUAGES CXX)

include(cmake/core.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The caller's stack may have only 64 KiB. Large buffers belong in thread_scratch.
target_compile_options(fused_vit_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wframe-larger-than=20480>)

# Portable comes first: of an inline function that several instruction sets share, the linker keeps that copy.
add_library(fused_vit_core SHARED ${FUSED_VIT_SOURCES} csrc/cpu/processor.cc)
target_link_libraries(fused_vit_core PRIVATE fused_vit_options)
add_instruction_set(fused_vit_core portable LANES 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(fused_vit_core avx2 LANES 8 FLAGS -mavx2 -mfma)
  add_instruction_set(fused_vit_core avx512 LANES 16 FLAGS ${avx512})
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"tilerelease; {vex} vpdpbusd %ymm0, %ymm0, %ymm0\"); }" HAS_AMX_ASSEMBLER)
  if(HAS_AMX_ASSEMBLER)
    add_instruction_set(fused_vit_core avx2_dots LANES 8 FLAGS -mavx2 -mfma -DFUSED_VIT_DOTS)
    add_instruction_set(fused_vit_core avx512_dots LANES 16 FLAGS ${avx512} -DFUSED_VIT_DOTS)
    add_instruction_set(fused_vit_core amx LANES 16 FLAGS ${avx512} -DFUSED_VIT_DOTS -DFUSED_VIT_TILES)
  else()
    message(WARNING "Building without AMX and VNNI: they need binutils 2.36 or Clang 12.")
  endif()
endif()

include(cmake/cuda.cmake)

pybind11_add_module(_native NO_EXTRAS csrc/api/python/module.cc)
target_compile_definitions(_native PRIVATE FUSED_VIT_MODULE=_native)
target_link_libraries(_native PRIVATE fused_vit_core fused_vit_options)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS fused_vit_core _native DESTINATION .)
# The Paddle glue is compiled on first use, against the user's own Paddle.
install(DIRECTORY csrc/api/paddle DESTINATION glue/api)
install(FILES csrc/api/c/fused_vit.h DESTINATION glue/api/c)
install(FILES csrc/base/types.h DESTINATION glue/base)
