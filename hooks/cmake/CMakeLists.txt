cmake_minimum_required(VERSION 3.18)
project(checkpoint CXX)

option(WITH_KERNEL "Also build the program with a CUDA kernel; needs --nvcc" OFF)
if(WITH_KERNEL)
  enable_language(CUDA)
endif()

find_package(Torch REQUIRED)

add_executable(read_checkpoint read_checkpoint.cpp)
target_link_libraries(read_checkpoint ${TORCH_LIBRARIES})
install(TARGETS read_checkpoint)

if(WITH_KERNEL)
  add_executable(scale scale.cu)
  target_link_libraries(scale ${TORCH_LIBRARIES})
  install(TARGETS scale)
endif()
