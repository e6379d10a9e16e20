// Five models that did not fit their authors' machines, each written with stock modules.
#pragma once

#include <memory>
#include <string>

#include "spillway/config.h"

namespace workloads {

struct Model;

// kSmall has the same layers at a size that tests can compare with plain LibTorch.
enum class Scale { kFull, kSmall };

struct Example {
  std::string name;
  spillway::Config config;
  spillway::Bytes card;  // its author's GPU
  // The size of a batch, in the dimension that the model varies. Steps draw from this range.
  int64_t smallest = 1;
  int64_t largest = 1;
  std::shared_ptr<Model> (*make)(Scale) = nullptr;
  bool loads_weights = false;
};

Example conv_lstm();
Example text_autoencoder();
Example variable_length();
Example vgg_transfer();
Example wide_linear();

// That of this program.
Example chosen();

struct Options {
  Scale scale = Scale::kFull;
  int steps = 3;
  bool plan = true;
  bool plain = false;  // no Spillway at all
  bool gpu = false;
  bool keep_graphs = false;
  bool sharded = false;  // among the processes of torchrun
};

// Trains on synthetic data, and prints what it measures. The last line is JSON. Returns the exit
// status.
int run(const Example& example, const Options& options);

}  // namespace workloads
