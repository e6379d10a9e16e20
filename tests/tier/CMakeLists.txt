spillway_test(tier_test LINK spillway_tier)
spillway_together(tier_test tier arena_test.cc placement_test.cc)
