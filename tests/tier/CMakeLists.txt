spillway_test(tier_test SOURCES device_test.cc placement_test.cc LINK spillway_tier)
