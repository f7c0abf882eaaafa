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

# processor.cc and absent.cc are apart, since the tests and a build with CUDA replace them.
file(GLOB FUSED_VIT_SOURCES CONFIGURE_DEPENDS ${FUSED_VIT_CSRC}/base/*.cc ${FUSED_VIT_CSRC}/quant/*.cc
     ${FUSED_VIT_CSRC}/model/*.cc ${FUSED_VIT_CSRC}/cpu/*.cc ${FUSED_VIT_CSRC}/api/c/*.cc)
list(FILTER FUSED_VIT_SOURCES EXCLUDE REGEX "/cpu/(instruction_set|processor)\\.cc$")
file(GLOB FUSED_VIT_CUDA_SOURCES CONFIGURE_DEPENDS ${FUSED_VIT_CSRC}/cuda/*.cc
     ${FUSED_VIT_CSRC}/cuda/kernels/*.cu ${FUSED_VIT_CSRC}/cuda/hopper/gemm_plan.cc)
list(FILTER FUSED_VIT_CUDA_SOURCES EXCLUDE REGEX "/absent\\.cc$")

# These rely on the compiler to vectorise them. The checksum reads any tensor as 32-bit words.
set_source_files_properties(
  ${FUSED_VIT_CSRC}/model/balance.cc ${FUSED_VIT_CSRC}/base/checksum.cc
  ${FUSED_VIT_CSRC}/quant/codes.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-strict-aliasing")

# Compiles the kernels for one instruction set into `target`.
function(add_instruction_set target name)
  cmake_parse_arguments(ISA "" "LANES" "FLAGS" ${ARGN})
  set(objects ${target}_${name})
  add_library(${objects} OBJECT ${FUSED_VIT_CSRC}/cpu/instruction_set.cc)
  target_link_libraries(${objects} PRIVATE fused_vit_options)
  target_compile_definitions(${objects} PRIVATE FUSED_VIT_ISA=${name} FUSED_VIT_LANES=${ISA_LANES})
  target_compile_options(${objects} PRIVATE -ffp-contract=fast -fno-math-errno ${ISA_FLAGS})
  target_link_libraries(${target} PRIVATE ${objects})
endfunction()
