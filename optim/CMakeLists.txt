spillway_library(optim
  SOURCES adam.cc compact.cc gradient.cc
  PUBLIC spillway_core
  PRIVATE hwy::hwy)
