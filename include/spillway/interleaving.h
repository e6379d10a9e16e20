// How the micro-batches of a step take turns, so that they share each fetch of a weight.
//
// The passes are cut into blocks, and every micro-batch of a group runs one block before any runs
// the next. Offload::interleave does all of that. These types are for trainers without LibTorch.
#pragma once

#include <optional>
#include <vector>

#include "spillway/types.h"

namespace spillway {

// What one micro-batch does in its forward and backward passes.
struct MicroBatchProfile {
  struct Use {
    uint64_t weights = 0;  // any number that tells them from other weights
    uint64_t bytes = 0;    // of the whole tensor, on all ranks together
    bool gradient = false;
  };
  // A place at which it could hand over to the next one.
  struct Point {
    uint64_t name = 0;  // the same on every rank
    // What it would keep outside the store meanwhile, beside what it has saved for backward.
    uint64_t live_bytes = 0;
    bool closed = false;    // handing over here would change a result
    std::vector<Use> uses;  // up to the next point
  };

  Tier tier = Tier::kHost;  // in which it computes
  std::vector<Point> points;
  // What it saves for backward and may give to the store.
  uint64_t saved_bytes = 0;
  // How much of that a whole group may keep outside the store. Default: as much as one saves.
  std::optional<uint64_t> outside_bytes;
  // Gradients of its own that it keeps in the store for the length of a pass.
  uint64_t unsummed_bytes = 0;
  // The time that it takes on a device, without waits for the drive. Zero if that is not known.
  double seconds = 0;
};

struct Interleaving {
  // A micro-batch hands over at the first of these that it comes to in each block. So one that
  // leaves out a layer or an expert still keeps in step with the others.
  struct Stop {
    uint64_t point = 0;  // its name
    uint64_t block = 0;  // counted from zero
    // Whether the block can stay in its tier. Only then is it worth a call of `begin_block`.
    bool fits = false;
  };

  // At most that many take turns with each other. With 1 they run as a plain loop.
  uint64_t group_size = 1;
  // In order, from the profile's first point on.
  std::vector<Stop> stops;
  // How much of what a group saves for backward stays outside the store.
  uint64_t outside_bytes = 0;
  // How many of the profile's size there is room for, should the real ones be larger.
  double capacity = 1;
};

}  // namespace spillway
