spillway_program(other_language SOURCES other_language.cc LINK spillway::libtorch)
target_compile_options(other_language PRIVATE -O0)

foreach(name everyday files huggingface offload opinfo optimizer process ranks)
  add_test(NAME python_${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  # CTest starts the costly tests first, so that none runs alone at the end.
  set_tests_properties(python_${name} PROPERTIES COST 100 ENVIRONMENT "${python_environment}")
endforeach()
set_tests_properties(python_ranks PROPERTIES PROCESSORS 2)
