# Each release has a folder of programs that were written against it, and of files that it wrote.
# ../package builds those in C++, as a user's project would.

add_test(NAME compatibility_files_are_unchanged COMMAND sha256sum --check --quiet SHA256SUMS
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

# Gives the command an empty folder as its last argument.
set(in_scratch sh -c "scratch=$(mktemp -d -p .) && trap 'rm -r $scratch' 0 && \"$@\" $scratch" sh)
foreach(release 0.1 0.2)
  # Their names differ from release to release, since mypy takes those for the names of modules.
  file(GLOB command_program ${release}/command_program*.py)
  file(GLOB python_program ${release}/python_program*.py)
  if(TARGET spillway_command)
    add_test(NAME compatibility_command_${release} COMMAND ${in_scratch} ${Python3_EXECUTABLE}
             ${command_program} $<TARGET_FILE:spillway_command>)
  endif()
  if(TARGET spillway_python)
    add_test(NAME compatibility_python_${release}
             COMMAND ${in_scratch} ${Python3_EXECUTABLE} ${python_program})
    set_tests_properties(compatibility_python_${release} PROPERTIES ENVIRONMENT "${python_environment}")
  endif()
endforeach()

# Never built. It puts the programs in compile_commands.json, for clang-tidy and editors.
add_library(compatibility_sources OBJECT EXCLUDE_FROM_ALL 0.1/engine_program.cc)
target_link_libraries(compatibility_sources PRIVATE spillway)
if(TARGET spillway_libtorch)
  target_sources(compatibility_sources PRIVATE 0.1/libtorch_program.cc 0.2/libtorch_program.cc)
  target_link_libraries(compatibility_sources PRIVATE spillway_libtorch)
endif()
