# Two billion elements take too long without optimisation or under a sanitizer.
spillway_test(optim_test
  SOURCES adam_test.cc compact_test.cc gradient_test.cc patch_test.cc sgd_test.cc
          $<$<CONFIG:Release>:huge_array_test.cc>
  LINK spillway_optim hwy::hwy)

if(TARGET LibTorch::cpu)
  spillway_test(optim_libtorch_test
    SOURCES libtorch_agreement_test.cc
    LINK spillway_optim LibTorch::cpu)
endif()
