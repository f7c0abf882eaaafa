# The core's sources and options, shared by the product and the tests' emulated builds.
cmake_path(SET FUSED_VIT_CSRC NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../csrc)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Threads REQUIRED)
add_library(fused_vit_options INTERFACE)
target_include_directories(fused_vit_options INTERFACE ${FUSED_VIT_CSRC})
target_compile_options(fused_vit_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_link_libraries(fused_vit_options INTERFACE Threads::Threads)

set(FUSED_VIT_SOURCES
    core/balance.cc
    core/checksum.cc
    core/description.cc
    core/encoder.cc
    core/fused_vit.cc
    core/model.cc
    core/quantize.cc
    core/self_check.cc
    core/single_stage.cc
    core/tensor.cc
    core/weights.cc
    cpu/backend.cc
    cpu/packed.cc
    cpu/pages.cc
    cpu/thread_pool.cc
    cpu/tiers.cc)
list(TRANSFORM FUSED_VIT_SOURCES PREPEND ${FUSED_VIT_CSRC}/)
set(FUSED_VIT_CUDA_SOURCES
    attention.cu
    attention_fma.cu
    backend.cc
    checksum.cu
    elementwise.cu
    gemm.cu
    layer_norm.cu
    library.cc
    linear.cc
    stages.cc)
list(TRANSFORM FUSED_VIT_CUDA_SOURCES PREPEND ${FUSED_VIT_CSRC}/cuda/)
# These rely on the compiler to vectorise them. The checksum reads any tensor as 32-bit words.
set_source_files_properties(
  ${FUSED_VIT_CSRC}/core/balance.cc ${FUSED_VIT_CSRC}/core/checksum.cc
  ${FUSED_VIT_CSRC}/core/quantize.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-strict-aliasing")

# Compiles the kernels for one instruction set into `target`.
function(add_tier target name)
  cmake_parse_arguments(TIER "" "LANES" "FLAGS" ${ARGN})
  set(objects ${target}_${name})
  add_library(${objects} OBJECT ${FUSED_VIT_CSRC}/cpu/tier.cc)
  target_link_libraries(${objects} PRIVATE fused_vit_options)
  target_compile_definitions(
    ${objects} PRIVATE FUSED_VIT_TIER=${name} FUSED_VIT_TIER_NAME="${name}"
                       FUSED_VIT_LANES=${TIER_LANES})
  target_compile_options(${objects} PRIVATE -ffp-contract=fast -fno-math-errno ${TIER_FLAGS})
  target_link_libraries(${target} PRIVATE ${objects})
endfunction()
