find_package(CLI11 2 CONFIG REQUIRED)

file(READ report.html page)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report.html)
file(CONFIGURE OUTPUT report_page.cc @ONLY CONTENT
     "namespace spillway::cli { extern const char* const kReportPage = R\"page(@page@)page\"; }\n")

spillway_objects(spillway_commands SOURCES main.cc ${CMAKE_CURRENT_BINARY_DIR}/report_page.cc
                 LINK spillway CLI11::CLI11 nlohmann_json::nlohmann_json)
spillway_together(spillway_commands commands
  bench.cc checkpoint.cc computing.cc doctor.cc measure.cc plan.cc report.cc terminal.cc
  trace_reader.cc trace_summary.cc tune.cc)
target_compile_definitions(spillway_commands PRIVATE SPILLWAY_VERSION="${PROJECT_VERSION}")
# What is timed is in the libraries, and optimising the rest further only slows the build.
target_compile_options(spillway_commands PRIVATE -O1)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

spillway_program(spillway_command LINK spillway_commands)
set_target_properties(spillway_command PROPERTIES OUTPUT_NAME spillway)
install(TARGETS spillway_command)
