spillway_test(tier_test SOURCES arena_test.cc placement_test.cc LINK spillway_tier)
