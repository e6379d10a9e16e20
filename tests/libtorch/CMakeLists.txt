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
spillway_libtorch_tests(tests_on_device device_test.cc)
spillway_libtorch_tests(simulated_libtorch on_simulated_gpu.cc simulated_kernels.cc)

set(everywhere tests_anywhere tests_beyond_budget)
spillway_test(libtorch_test LINK ${everywhere} tests_on_cpu)
spillway_test(libtorch_simulated_test PREFIX Simulated. FILTER -Host*
              SOURCES ../device/simulated_back_end.cc
              LINK ${everywhere} tests_on_device simulated_libtorch spillway_simulated_device)

if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::cuda)
  spillway_test(libtorch_gpu_test PREFIX Gpu. FILTER -Host* SOURCES on_gpu.cc ../device/cuda_back_end.cc
                LINK ${everywhere} tests_on_device LibTorch::cuda CUDA::cudart_static)
endif()
