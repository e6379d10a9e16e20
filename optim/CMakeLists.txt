spillway_library(optim
  SOURCES adam.cc bounds.cc compact.cc gradient.cc master_format.cc patch.cc sgd.cc update_rule.cc
  PUBLIC spillway_core
  PRIVATE hwy::hwy)
# Races do not depend on the instruction set, and each set is compiled and tested by itself.
if(SPILLWAY_SANITIZE STREQUAL thread)
  target_compile_definitions(spillway_optim PUBLIC "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3|HWY_AVX3_DL)")
endif()
