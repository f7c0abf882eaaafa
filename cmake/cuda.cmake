# Adds the CUDA backend to fused_vit_core where nvcc and cuBLASLt are found, or the reason why not.
set(FUSED_VIT_CUDA "$ENV{FUSED_VIT_CUDA}" CACHE STRING "0 forbids the CUDA build, 1 demands it")
set(FUSED_VIT_CUBLAS "$ENV{FUSED_VIT_CUBLAS}" CACHE PATH "A folder with cuBLASLt's include and lib")

if(FUSED_VIT_CUDA STREQUAL "0")
  set(no_cuda "FUSED_VIT_CUDA was 0")
else()
  find_package(CUDAToolkit 11.8 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    set(no_cuda "no nvcc 11.8 or newer was found")
  else()
    # The toolkit's, or the wheel that Paddle and PyTorch bring, which has only a versioned library.
    set(major ${CUDAToolkit_VERSION_MAJOR})
    set(wheel_folders nvidia/cu${major} nvidia/cublas)
    list(TRANSFORM wheel_folders PREPEND ${Python_SITELIB}/ OUTPUT_VARIABLE roots)
    list(PREPEND roots ${FUSED_VIT_CUBLAS} ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_INCLUDE_DIRS})
    find_library(CUBLASLT_LIBRARY libcublasLt.so.${major} HINTS ${roots} PATH_SUFFIXES lib lib64)
    find_path(CUBLASLT_INCLUDE cublasLt.h HINTS ${roots} PATH_SUFFIXES include)
    if(NOT CUBLASLT_LIBRARY OR NOT CUBLASLT_INCLUDE)
      set(no_cuda "nvcc ${major} was found, but no cuBLASLt ${major} with its headers")
    endif()
  endif()
endif()

if(no_cuda)
  if(FUSED_VIT_CUDA STREQUAL "1")
    message(FATAL_ERROR "FUSED_VIT_CUDA is 1, but ${no_cuda}. See docs/gpu.md.")
  endif()
  message(STATUS "Building for the CPU only, because ${no_cuda}.")
  target_sources(fused_vit_core PRIVATE csrc/cuda/absent.cc)
  set_source_files_properties(csrc/cuda/absent.cc PROPERTIES COMPILE_DEFINITIONS
                                                             "FUSED_VIT_NO_CUDA_REASON=\"${no_cuda}\"")
  return()
endif()

# Plain 90 also keeps PTX, which newer cards compile when they load it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 90)
  if(major LESS 13)
    list(PREPEND CMAKE_CUDA_ARCHITECTURES 70-real)
  endif()
endif()
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

add_library(fused_vit_cuda OBJECT ${FUSED_VIT_CUDA_SOURCES})
# The toolkit first: the wheel's folder can also hold a part of another version's runtime headers.
target_include_directories(fused_vit_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${CUBLASLT_INCLUDE})
# A static runtime can't clash with Paddle's, and loads on a machine that has no driver.
target_link_libraries(fused_vit_cuda PUBLIC fused_vit_options CUDA::cudart_static ${CUBLASLT_LIBRARY})
target_link_libraries(fused_vit_core PRIVATE fused_vit_cuda)

# Code for sm_90a runs on sm_90 alone, so these kernels are compiled apart.
string(REPLACE native "${CMAKE_CUDA_ARCHITECTURES_NATIVE}" architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.5 AND architectures MATCHES "(^|;)90|^all")
  add_library(fused_vit_hopper OBJECT csrc/cuda/hopper/gemm.cu csrc/cuda/hopper/attention.cu
                                      csrc/cuda/hopper/graph.cc csrc/cuda/hopper/tensor_map.cc)
  set_target_properties(fused_vit_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(fused_vit_hopper PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>)
  target_link_libraries(fused_vit_hopper PRIVATE fused_vit_options CUDA::cudart_static)
  target_link_libraries(fused_vit_core PRIVATE fused_vit_hopper)
else()
  message(STATUS "Building without the kernels for the H100, which need nvcc 12.5 and architecture 90.")
  target_sources(fused_vit_cuda PRIVATE csrc/cuda/hopper/absent.cc)
endif()
target_link_options(fused_vit_core PRIVATE LINKER:--exclude-libs,ALL)

cmake_path(GET CUBLASLT_LIBRARY PARENT_PATH cublas_folder)
list(TRANSFORM wheel_folders REPLACE ".+" "$ORIGIN/../../\\0/lib")
set_target_properties(fused_vit_core PROPERTIES INSTALL_RPATH "${wheel_folders};${cublas_folder}")
