spillway_test(checkpoint_test SOURCES safetensors_test.cc LINK spillway_checkpoint)

# scripts/long-checks builds and runs these two. Only clang links the second.
spillway_program(copy_weights SOURCES copy_weights.cc LINK spillway)
spillway_program(parsers_fuzzer SOURCES parsers_fuzzer.cc LINK spillway_checkpoint)
target_link_options(parsers_fuzzer PRIVATE -fsanitize=fuzzer)
set_target_properties(copy_weights parsers_fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
