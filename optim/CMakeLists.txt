spillway_library(optim
  SOURCES adam.cc bounds.cc compact.cc gradient.cc master_format.cc patch.cc sgd.cc update_rule.cc
  PUBLIC spillway_core
  PRIVATE hwy::hwy)
