# NVIDIA's libraries, in each way that projects link them. No source includes torch, so it builds in seconds.
cmake_minimum_required(VERSION 3.18)
project(cuda_libraries CXX)

if(TOOLKIT_FIRST)
  find_package(CUDAToolkit REQUIRED)
endif()
find_package(Torch REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(by_target versions.cpp)
target_link_libraries(by_target CUDA::cudart CUDA::cublas CUDA::curand)

add_executable(by_name versions.cpp)
target_include_directories(by_name PRIVATE ${CUDA_INCLUDE_DIRS})
target_link_directories(by_name PRIVATE ${CUDA_TOOLKIT_ROOT_DIR}/lib64)
target_link_libraries(by_name cudart cublas curand)

add_library(with_driver MODULE driver.cpp)
target_link_libraries(with_driver torch torch_python CUDA::curand -lcuda)

add_executable(kernel kernel.cu)
configure_file(kernel.cu legacy.cu COPYONLY)
cuda_add_library(legacy SHARED ${CMAKE_CURRENT_BINARY_DIR}/legacy.cu)
