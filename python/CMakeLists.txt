# Makes the package in <build>/python, which works from there on PYTHONPATH.

set(package ${CMAKE_CURRENT_BINARY_DIR}/spillway)

Python3_add_library(spillway_python MODULE WITH_SOABI)
spillway_together(spillway_python binding files.cc interleave.cc module.cc offload.cc optimizer.cc reports.cc tensors.cc)
set_target_properties(spillway_python PROPERTIES
  OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)
target_include_directories(spillway_python PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(spillway_python PRIVATE spillway_libtorch LibTorch::python)
# It only passes calls on, but the linker prefers its copies of LibTorch's inline functions.
target_compile_options(spillway_python PRIVATE -O1)
# Another module of the process may have its own Abseil or Highway.
target_link_options(spillway_python PRIVATE LINKER:--exclude-libs,ALL)

file(STRINGS ${LibTorch_ROOT_DIR}/version.py torch_identity REGEX "^(__version__|git_version) =")
list(TRANSFORM torch_identity REPLACE "^[^'\"]*['\"]([^'\"]*).*" "\\1")
list(GET torch_identity 0 torch_version)
list(GET torch_identity 1 torch_commit)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${LibTorch_ROOT_DIR}/version.py)
file(CONFIGURE OUTPUT ${package}/_build.py @ONLY CONTENT
     "VERSION = \"@PROJECT_VERSION@\"\nTORCH_VERSION = \"@torch_version@\"\nTORCH_COMMIT = \"@torch_commit@\"\n")

if(SKBUILD)
  install(TARGETS spillway_python DESTINATION spillway COMPONENT python)
  install(FILES ${package}/_build.py DESTINATION spillway COMPONENT python)
  # In the package the command finds a wheel's libraries, wherever pip has put the scripts.
  install(PROGRAMS $<TARGET_FILE:spillway_command> DESTINATION spillway COMPONENT python)
  install(PROGRAMS launcher.py RENAME spillway DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/spillway spillway/*.py spillway/*.pyi)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    file(MAKE_DIRECTORY ${package}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/spillway/${source} ${package}/${source} SYMBOLIC)
  endforeach()
endif()
