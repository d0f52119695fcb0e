# The same programs, on the archive that //:dist builds.
cmake_minimum_required(VERSION 3.24)
project(consumer CXX)

find_package(shard8 REQUIRED)
add_executable(on_cpus on_cpus.cc fp8_layer.cc)
target_link_libraries(on_cpus PRIVATE shard8::shard8)

add_executable(on_mpi on_mpi.cc fp8_layer.cc)
target_link_libraries(on_mpi PRIVATE shard8::mpi)

if(shard8_WITH_CUDA)
  add_executable(on_gpus on_gpus.cc fp8_layer.cc)
  target_link_libraries(on_gpus PRIVATE shard8::shard8)
endif()
