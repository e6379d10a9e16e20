spillway_library(io
  SOURCES queue.cc spill_file.cc spill_space.cc stripes.cc thread_queue.cc transfer.cc
          uring_queue.cc
  PUBLIC spillway_core
  PRIVATE PkgConfig::spillway_uring)
