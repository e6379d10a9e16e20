spillway_library(io PUBLIC spillway_core PRIVATE PkgConfig::spillway_uring)
spillway_together(spillway_io io
  file_stream.cc file_watch.cc nameless_file.cc queue.cc source_file.cc spill_file.cc spill_space.cc stripes.cc thread_queue.cc
  transfer.cc uring_queue.cc)
