# A user's project, which knows Spillway only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES CXX)
enable_testing()

find_package(Spillway REQUIRED)
add_executable(core_consumer core_consumer.cc)
target_link_libraries(core_consumer PRIVATE spillway::spillway)
add_test(NAME core COMMAND core_consumer)

if(WITH_LIBTORCH)
  find_package(Spillway REQUIRED COMPONENTS libtorch)
  add_executable(libtorch_consumer libtorch_consumer.cc)
  target_link_libraries(libtorch_consumer PRIVATE spillway::libtorch)
  add_test(NAME libtorch COMMAND libtorch_consumer)
endif()
