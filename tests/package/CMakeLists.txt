find_package(Git)
foreach(way tarball subdirectory git)
  if(way STREQUAL git AND NOT (GIT_FOUND AND EXISTS ${PROJECT_SOURCE_DIR}/.git))
    continue()
  endif()
  add_test(NAME package_${way}
           COMMAND ${CMAKE_COMMAND} -DWAY=${way}
                   -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
                   -DBUILD_DIR=${PROJECT_BINARY_DIR}
                   -DVERSION=${PROJECT_VERSION}
                   -DGENERATOR=${CMAKE_GENERATOR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER}
                   -DWITH_LIBTORCH=$<TARGET_EXISTS:spillway_libtorch>
                   -DWITH_COMMAND=$<TARGET_EXISTS:spillway_command>
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/consume.cmake)
  set_tests_properties(package_${way} PROPERTIES COST 100)
endforeach()
