# Each back end is a set of objects that defines `open_device`, or the CUDA calls beneath it.
add_library(spillway_simulated_gpu STATIC simulated_gpu.cc)
target_include_directories(spillway_simulated_gpu PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(spillway_simulated_gpu PUBLIC spillway_core)
spillway_objects(spillway_simulated_device SOURCES simulated_device.cc LINK spillway_simulated_gpu)

# The tests that every back end passes.
spillway_objects(device_tests SOURCES contract_test.cc store_test.cc ../../engine/train/training_test.cc
                 LINK spillway_engine spillway_faulty_queue)
spillway_test_options(device_tests)

spillway_test(simulated_test SOURCES ranks_test.cc simulated_back_end.cc simulated_test.cc
                                     simulation_test.cc
              LINK device_tests spillway_simulated_device)

# Leaving out any one kind of wait has to make those tests fail.
file(STRINGS ${PROJECT_SOURCE_DIR}/tier/device/device.h reasons REGEX "^  k[A-Za-z]+Before[A-Za-z]+,")
set(index 0)
foreach(line IN LISTS reasons)
  if(line MATCHES "^  k([A-Za-z]+),")
    add_test(NAME WithoutWait.${CMAKE_MATCH_1}
             COMMAND simulated_test --gtest_filter=DeviceStore.*Does*:DeviceStore.A*:*SlowLink*:*Gather*Gpus)
    set_tests_properties(WithoutWait.${CMAKE_MATCH_1} PROPERTIES
      ENVIRONMENT SIMULATED_GPU_SKIP=${index} PASS_REGULAR_EXPRESSION "FAILED|Sanitizer")
    math(EXPR index "${index} + 1")
  endif()
endforeach()

if(SPILLWAY_WITH_CUDA)
  spillway_objects(cuda_back_end SOURCES cuda_back_end.cc LINK spillway_core spillway_cuda_runtime)
  spillway_test(cuda_stand_in_test PREFIX StandIn. FILTER -*/Host SOURCES cuda_test.cc
                LINK cuda_stand_in cuda_back_end device_tests)
  spillway_test(gpu_test PREFIX Gpu. FILTER -*/Host LINK cuda_back_end device_tests)
endif()
