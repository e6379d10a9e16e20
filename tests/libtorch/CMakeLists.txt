spillway_test(libtorch_test SOURCES interception_test.cc setup_test.cc training_test.cc
              LINK spillway_libtorch)
# Against LibTorch's headers even -O1 doubles the time to compile.
target_compile_options(libtorch_test PRIVATE -O0)
