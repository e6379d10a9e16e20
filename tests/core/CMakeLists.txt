spillway_test(core_test LINK spillway_core)
spillway_together(core_test core float16_test.cc machine_test.cc messages_test.cc page_heap_test.cc
  block_cyclic_test.cc health_test.cc lock_order_test.cc read_ahead_test.cc)
