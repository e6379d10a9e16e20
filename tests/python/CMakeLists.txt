spillway_program(other_language SOURCES other_language.cc LINK spillway::libtorch)
target_compile_options(other_language PRIVATE -O0)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
# The interpreter may have no torch of its own, or another.
cmake_path(GET LibTorch_ROOT_DIR PARENT_PATH beside_torch)
set(environment BIN_DIR=${PROJECT_BINARY_DIR}/bin SCRATCH_DIR=${PROJECT_BINARY_DIR} HF_HUB_OFFLINE=1
                PYTHONPATH=${PROJECT_BINARY_DIR}/python:${beside_torch})
foreach(name everyday files huggingface offload opinfo optimizer process ranks)
  add_test(NAME python_${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(python_${name} PROPERTIES ENVIRONMENT "${environment}")
endforeach()
set_tests_properties(python_ranks PROPERTIES PROCESSORS 2)
