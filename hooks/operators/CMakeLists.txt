cmake_minimum_required(VERSION 3.18)
project(detect CXX)

find_package(TorchVision REQUIRED)

add_executable(detect detect.cpp)
target_link_libraries(detect PRIVATE TorchVision::TorchVision)
install(TARGETS detect)
