spillway_library(optim
  SOURCES adam.cc compact.cc gradient.cc master_format.cc sgd.cc update_rule.cc
  PUBLIC spillway_core
  PRIVATE hwy::hwy)
