find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# spillway_test(<name> SOURCES ... LINK ...) makes bin/<name> and registers its tests.
function(spillway_test name)
  spillway_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  # The time goes into the libraries, and optimising the tests further only slows the build.
  target_compile_options(${name} PRIVATE -O1)
  # Spill files belong on a disk, and the system's temporary folder may be in RAM.
  target_compile_definitions(${name} PRIVATE SPILLWAY_SCRATCH_DIR="${PROJECT_BINARY_DIR}")
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

foreach(folder core io tier optim checkpoint engine)
  add_subdirectory(${folder})
endforeach()
if(TARGET spillway_libtorch)
  add_subdirectory(libtorch)
endif()
add_subdirectory(examples)
# A sanitized library links only into a sanitized program, which a user's is not.
if(NOT SPILLWAY_SANITIZE)
  add_subdirectory(package)
endif()
