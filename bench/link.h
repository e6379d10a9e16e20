// The link that link_bench.cc measures. The implementation is chosen by which file is linked.
#pragma once

#include <cstdint>

namespace spillway::bench {

// Returns by how much the link is scaled down. Sizes shrink alike, so a chunk takes as long as
// ever.
uint64_t set_up_link();

}  // namespace spillway::bench
