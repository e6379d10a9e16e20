# training_test.cc runs on the host and on each device, so it is built in ../tier/device.
spillway_test(engine_test SOURCES ../support/file_calls.cc
              LINK spillway_engine spillway_faulty_queue)
spillway_together(engine_test store
  access/beyond_test.cc access/in_place_test.cc faults_test.cc access/store_test.cc schedule/use_order_test.cc)
spillway_together(engine_test checkpoints
  checkpoint/checkpoint_crash_test.cc checkpoint/checkpoint_test.cc config/config_test.cc platform_test.cc checkpoint/rescue_test.cc
  simulation_test.cc train/state_access_test.cc tuning_test.cc)
spillway_together(engine_test logs checkpoint/background_test.cc train/log_test.cc train/lookahead_test.cc)
spillway_together(engine_test ranks plan/interleaving_test.cc ranks/ranks_test.cc)
target_compile_definitions(engine_test PRIVATE
  SPILLWAY_VERSION_1_DIR="${CMAKE_CURRENT_SOURCE_DIR}/checkpoints_v1"
  SPILLWAY_SETTINGS_PAGE="${PROJECT_SOURCE_DIR}/docs/settings.md")
foreach(call fsync fallocate mkdir rmdir unlink link rename renameat2)
  target_link_options(engine_test PRIVATE LINKER:--wrap=${call})
endforeach()

if(NOT SPILLWAY_SANITIZE)
  # It replaces operator new, as the sanitizers do.
  spillway_test(allocation_test SOURCES allocation_test.cc LINK spillway_engine spillway_faulty_queue)

  # The same program on an emulated CPU that has nothing after SSE3, whatever this one has.
  find_program(QEMU_X86_64 qemu-x86_64)
  if(QEMU_X86_64 AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_test(NAME OldCpu.ResumesBitIdentically
             COMMAND ${QEMU_X86_64} -cpu qemu64 $<TARGET_FILE:engine_test>
                     --gtest_filter=CheckpointTest.VersionOneStillLoads:CheckpointTest.LoadsIn*)
    set_tests_properties(OldCpu.ResumesBitIdentically PROPERTIES
      PASS_REGULAR_EXPRESSION "PASSED  . 2 tests")
  endif()
endif()
