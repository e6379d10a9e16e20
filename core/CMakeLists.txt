spillway_library(core
  SOURCES machine.cc notice.cc settings.cc threads.cc types.cc
  PUBLIC absl::status absl::statusor absl::strings absl::str_format Threads::Threads)
