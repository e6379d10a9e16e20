find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# For a program or an object library with tests in it.
function(spillway_test_options target)
  target_link_libraries(${target} PRIVATE GTest::gmock)
  # The time goes into the libraries, and optimising the tests further only slows the build.
  target_compile_options(${target} PRIVATE -O1)
  # Spill files belong on a disk, and the system's temporary folder may be in RAM.
  target_compile_definitions(${target} PRIVATE SPILLWAY_SCRATCH_DIR="${PROJECT_BINARY_DIR}")
endfunction()

# spillway_test(<name> [PREFIX <text>] [FILTER <pattern>] SOURCES ... LINK ...) makes bin/<name> and
# registers its tests.
function(spillway_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PREFIX;FILTER" "")
  spillway_program(${name} ${arg_UNPARSED_ARGUMENTS})
  spillway_test_options(${name})
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  # Some tests fill the card, or measure what is free on it.
  if(arg_PREFIX STREQUAL Gpu.)
    set(properties PROPERTIES RESOURCE_LOCK gpu)
  endif()
  gtest_discover_tests(${name} TEST_PREFIX "${arg_PREFIX}" TEST_FILTER "${arg_FILTER}"
                       DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES ${properties})
endfunction()

foreach(folder core io tier optim checkpoint engine tier/device)
  add_subdirectory(${folder})
endforeach()

if(SPILLWAY_WITH_CUDA)
  add_subdirectory(cuda)
endif()

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
if(TARGET spillway_python)
  # The interpreter may have no torch of its own, or another.
  cmake_path(GET LibTorch_ROOT_DIR PARENT_PATH beside_torch)
  set(python_environment BIN_DIR=${PROJECT_BINARY_DIR}/bin SCRATCH_DIR=${PROJECT_BINARY_DIR}
      HF_HUB_OFFLINE=1 PYTHONPATH=${PROJECT_BINARY_DIR}/python:${beside_torch})
  add_subdirectory(python)
endif()
if(TARGET spillway_libtorch)
  add_subdirectory(libtorch)
  add_subdirectory(docs)
endif()
if(TARGET spillway_command)
  add_subdirectory(cli)
endif()
add_subdirectory(examples)
# A sanitized library links only into a sanitized program, which a user's is not.
if(NOT SPILLWAY_SANITIZE)
  add_subdirectory(compatibility)
  add_subdirectory(package)
  add_test(NAME folder_rules COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/scripts/folders_test.py)
endif()
