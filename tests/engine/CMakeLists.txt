spillway_test(engine_test SOURCES faults_test.cc store_test.cc training_test.cc use_order_test.cc
              LINK spillway_engine spillway_faulty_queue)
