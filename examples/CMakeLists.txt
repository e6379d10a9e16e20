if(LibTorch_FOUND)
  add_subdirectory(common)
endif()
if(TARGET spillway_libtorch)
  add_subdirectory(gpt2)
endif()

spillway_program(engine_mlp SOURCES engine_mlp.cc LINK spillway::spillway)
