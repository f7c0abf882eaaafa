# The real core on software models of a GPU, cuBLASLt, AMX and AVX-512, under ASan and UBSan.
cmake_minimum_required(VERSION 3.24)
project(emulated_core LANGUAGES CXX)

set(FUSED_VIT_ROOT ${CMAKE_CURRENT_LIST_DIR}/../.. CACHE PATH "The tree whose kernels are tested")
include(${FUSED_VIT_ROOT}/cmake/core.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(fused_vit_options INTERFACE ${sanitizers} -Wno-psabi -Wno-unknown-pragmas
                                                   -fno-strict-aliasing)
target_link_options(fused_vit_options INTERFACE ${sanitizers})
# This folder comes first, so that its cuda/kernels/ptx.h and cpu/simd/dot_instructions.h hide the real ones.
target_include_directories(fused_vit_options BEFORE INTERFACE ${CMAKE_CURRENT_LIST_DIR})

set_source_files_properties(${FUSED_VIT_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
pybind11_add_module(_emulated NO_EXTRAS ${FUSED_VIT_CSRC}/api/python/module.cc ${FUSED_VIT_SOURCES}
                    ${FUSED_VIT_CUDA_SOURCES} ${FUSED_VIT_CSRC}/cuda/hopper/absent.cc
                    block.cc cublas_lt.cc device.cc processor.cc traffic.cc)
target_compile_definitions(_emulated PRIVATE FUSED_VIT_MODULE=_emulated)
target_link_libraries(_emulated PRIVATE fused_vit_options)
# The models only do arithmetic on checked addresses, and are most of the run time.
set_source_files_properties(block.cc cublas_lt.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=undefined")

set_source_files_properties(${FUSED_VIT_CSRC}/api/python/module.cc PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all")

add_instruction_set(_emulated portable LANES 4)
add_instruction_set(_emulated avx2_dots LANES 8 FLAGS -O0 -DFUSED_VIT_DOTS)
add_instruction_set(_emulated avx512 LANES 16 FLAGS -O0)
add_instruction_set(_emulated avx512_dots LANES 16 FLAGS -O0 -DFUSED_VIT_DOTS)
add_instruction_set(_emulated amx LANES 16 FLAGS -O0 -DFUSED_VIT_DOTS -DFUSED_VIT_TILES)
