spillway_program(planted_run SOURCES planted_run.cc LINK spillway)
spillway_program(spillway_simulated LINK spillway_commands spillway_simulated_device)
spillway_test(write_speeds_test SOURCES write_speeds_test.cc LINK spillway_core)

foreach(name machine plan checkpoint report)
  add_test(NAME command_${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(command_${name} PROPERTIES ENVIRONMENT "BIN_DIR=${PROJECT_BINARY_DIR}/bin")
endforeach()
