add_test(NAME installed_package
         COMMAND ${CMAKE_COMMAND}
                 -DBUILD_DIR=${PROJECT_BINARY_DIR}
                 -DSCRATCH_DIR=${CMAKE_CURRENT_BINARY_DIR}/scratch
                 -DGENERATOR=${CMAKE_GENERATOR}
                 -DCOMPILER=${CMAKE_CXX_COMPILER}
                 -DWITH_LIBTORCH=$<TARGET_EXISTS:spillway_libtorch>
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/install_and_consume.cmake)

# Never built. It puts the consumer's sources in compile_commands.json, for clang-tidy and editors.
add_library(consumer_sources OBJECT EXCLUDE_FROM_ALL consumer/core_consumer.cc)
target_link_libraries(consumer_sources PRIVATE spillway)
if(TARGET spillway_libtorch)
  target_sources(consumer_sources PRIVATE consumer/libtorch_consumer.cc)
  target_link_libraries(consumer_sources PRIVATE spillway_libtorch)
endif()
