#include "bench/link.h"

uint64_t spillway::bench::set_up_link() { return 1; }
