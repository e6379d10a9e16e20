# training_test.cc runs on the host and on each device, so it is built in ../device.
spillway_test(engine_test SOURCES ../support/file_calls.cc
              LINK spillway_engine spillway_faulty_queue)
spillway_together(engine_test store beyond_test.cc faults_test.cc store_test.cc use_order_test.cc)
spillway_together(engine_test checkpoints
  checkpoint_crash_test.cc checkpoint_test.cc simulation_test.cc)
target_compile_definitions(engine_test PRIVATE
  SPILLWAY_VERSION_1_DIR="${CMAKE_CURRENT_SOURCE_DIR}/checkpoints_v1")
foreach(call fsync fallocate mkdir rmdir unlink link rename renameat2)
  target_link_options(engine_test PRIVATE LINKER:--wrap=${call})
endforeach()
