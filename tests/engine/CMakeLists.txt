# training_test.cc runs on the host and on each device, so it is built in ../device.
spillway_test(engine_test SOURCES beyond_test.cc faults_test.cc store_test.cc use_order_test.cc
              LINK spillway_engine spillway_faulty_queue)
