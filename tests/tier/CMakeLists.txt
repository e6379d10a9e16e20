spillway_test(tier_test LINK spillway_tier)
spillway_together(tier_test tier host/arena_test.cc host/placement_test.cc)
