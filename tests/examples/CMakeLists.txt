if(TARGET wide_matmul)
  spillway_test(wide_matmul_test SOURCES wide_matmul_test.cc LINK wide_matmul)
endif()

if(TARGET gpt2_finetune)
  set(environment
      GPT2_FINETUNE=$<TARGET_FILE:gpt2_finetune>
      SPILLWAY_SCRATCH_DIR=${PROJECT_BINARY_DIR}
      LIBTORCH_PARENT_DIR=${LibTorch_ROOT_DIR}/..)
  foreach(name gpt2_demo gpt2_transformers)
    add_test(NAME ${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
    set_tests_properties(${name} PROPERTIES
      ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 PROCESSORS 2)
  endforeach()
  if(TARGET torch_stand_in)
    add_test(NAME StandIn.gpt2 COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/gpt2_cuda_test.py)
    set_tests_properties(StandIn.gpt2 PROPERTIES SKIP_RETURN_CODE 77 COST 100 ENVIRONMENT
      "${environment};LD_PRELOAD=${stand_in_libraries};STAND_IN_CARDS=1;STAND_IN_CARD_MIB=8192")
  endif()
endif()

if(TARGET engine_mlp)
  add_test(NAME engine_mlp COMMAND engine_mlp ${PROJECT_BINARY_DIR})
  add_test(NAME sweep_threshold COMMAND sweep_threshold ${PROJECT_BINARY_DIR})
endif()

if(TARGET engine_cuda)
  add_test(NAME Gpu.engine_cuda COMMAND engine_cuda ${PROJECT_BINARY_DIR})
  set_tests_properties(Gpu.engine_cuda PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
endif()
