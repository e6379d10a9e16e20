add_library(spillway_faulty_queue STATIC ../support/faulty_queue.cc)
target_include_directories(spillway_faulty_queue PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(spillway_faulty_queue PUBLIC spillway_io)

spillway_test(io_test SOURCES queue_test.cc spill_space_test.cc LINK spillway_faulty_queue)
