spillway_library(core
  SOURCES free_ranges.cc machine.cc notice.cc page_heap.cc reports.cc settings.cc threads.cc
          trace.cc types.cc
  PUBLIC absl::btree absl::flat_hash_map absl::status absl::statusor absl::strings absl::str_format
         Threads::Threads)
