# Against LibTorch's headers even -O1 doubles the time to compile.
function(spillway_libtorch_tests name)
  spillway_objects(${name} LINK spillway_libtorch)
  spillway_together(${name} ${name} ${ARGN})
  spillway_test_options(${name})
  target_compile_options(${name} PRIVATE -O0)
endfunction()

spillway_libtorch_tests(tests_anywhere
  checkpoint_test.cc faults_test.cc interception_test.cc training_test.cc)
spillway_libtorch_tests(tests_beyond_budget
  activations_test.cc recompute_test.cc tiling_test.cc workloads_test.cc)
target_link_libraries(tests_beyond_budget PUBLIC workloads)
spillway_libtorch_tests(tests_on_cpu on_cpu.cc limit_test.cc plan_test.cc setup_test.cc)

set(everywhere tests_anywhere tests_beyond_budget)
spillway_test(libtorch_test LINK ${everywhere} tests_on_cpu)

# One program serves for a GPU and for the stand-in, which is preloaded.
if(TARGET torch_stand_in)
  spillway_libtorch_tests(tests_on_device device_test.cc on_gpu.cc)
  target_link_libraries(tests_on_device PUBLIC spillway_cuda_headers)
  spillway_test(libtorch_gpu_test PREFIX Gpu. FILTER -Host*
                LINK ${everywhere} tests_on_device cuda_back_end LibTorch::cuda)
  gtest_discover_tests(libtorch_gpu_test TEST_PREFIX StandIn. TEST_FILTER -Host*
                       DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES ENVIRONMENT LD_PRELOAD=${stand_in_libraries})
endif()
