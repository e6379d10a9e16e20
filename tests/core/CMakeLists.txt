spillway_test(core_test LINK spillway_core)
spillway_together(core_test core float16_test.cc machine_test.cc messages_test.cc page_heap_test.cc
  spread_test.cc)
