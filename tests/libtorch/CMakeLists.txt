# Against LibTorch's headers even -O1 doubles the time to compile.
function(spillway_libtorch_tests name)
  spillway_objects(${name} LINK spillway_libtorch)
  spillway_together(${name} ${name} ${ARGN})
  spillway_test_options(${name})
  target_compile_options(${name} PRIVATE -O0)
endfunction()

spillway_libtorch_tests(tests_anywhere
  files/checkpoint_test.cc faults_test.cc dispatch/interception_test.cc train/other_optimizers_test.cc
  train/training_test.cc)
spillway_libtorch_tests(tests_beyond_budget
  storage/activations_test.cc autograd/recompute_test.cc interleave/interleave_test.cc
  tiling/tiling_test.cc workloads_test.cc)
target_link_libraries(tests_beyond_budget PUBLIC workloads)
spillway_libtorch_tests(tests_on_cpu on_cpu.cc storage/limit_test.cc train/plan_test.cc storage/setup_test.cc)

set(everywhere tests_anywhere tests_beyond_budget)
spillway_test(libtorch_test LINK ${everywhere} tests_on_cpu)

# One program serves for a GPU and for the stand-in, which is preloaded.
if(TARGET torch_stand_in)
  spillway_libtorch_tests(tests_on_device storage/device_test.cc on_gpu.cc)
  target_link_libraries(tests_on_device PUBLIC spillway_cuda_headers)
  spillway_test(libtorch_gpu_test PREFIX Gpu. FILTER -Host*
                LINK ${everywhere} tests_on_device cuda_back_end LibTorch::cuda)
  gtest_discover_tests(libtorch_gpu_test TEST_PREFIX StandIn. TEST_FILTER -Host*
                       DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES ENVIRONMENT LD_PRELOAD=${stand_in_libraries})
  # Margins, slabs and loans grow with the card, so one that others have filled behaves differently.
  add_test(NAME StandIn.OnALargeCard COMMAND libtorch_gpu_test --gtest_filter=OnDevice.*)
  set_tests_properties(StandIn.OnALargeCard PROPERTIES
                       ENVIRONMENT "LD_PRELOAD=${stand_in_libraries};STAND_IN_CARD_MIB=81559")
endif()
