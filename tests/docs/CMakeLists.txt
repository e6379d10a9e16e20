file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT samples.cc DEPENDS samples.py ${pages}
                   COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/samples.py samples.cc)
spillway_objects(manual_samples SOURCES samples.cc LINK spillway::libtorch)
# A sample declares again what another takes for granted, and leaves its results to the reader.
target_compile_options(manual_samples PRIVATE -O0 -Wno-shadow -Wno-unused-variable)

if(TARGET spillway_python AND TARGET spillway_command)
  add_test(NAME manual COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/manual_test.py)
  set_tests_properties(manual PROPERTIES ENVIRONMENT "${python_environment}")
endif()
