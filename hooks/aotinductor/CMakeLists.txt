cmake_minimum_required(VERSION 3.18)
project(run_model CXX)

find_package(Torch REQUIRED)

add_executable(run_model run_model.cpp)
target_link_libraries(run_model ${TORCH_LIBRARIES})
install(TARGETS run_model)
