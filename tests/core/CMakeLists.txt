spillway_test(core_test
  SOURCES float16_test.cc machine_test.cc messages_test.cc page_heap_test.cc
  LINK spillway_core)
