spillway_program(other_language SOURCES other_language.cc LINK spillway::libtorch)
target_compile_options(other_language PRIVATE -O0)

Python3_add_library(extension MODULE WITH_SOABI extension.cc)
target_link_libraries(extension PRIVATE LibTorch::cpu LibTorch::python)
target_compile_options(extension PRIVATE -O0)

foreach(name any_optimizer assignment everyday experts files huggingface in_place interleave log offload opinfo optimizer process
             quantized ranks saving sgd sharing state tiling twin users_code)
  add_test(NAME python_${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  # CTest starts the costly tests first, so that none runs alone at the end.
  set_tests_properties(python_${name} PROPERTIES COST 100 ENVIRONMENT "${python_environment}")
endforeach()
foreach(name kernels recipes)
  add_test(NAME python_${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(python_${name} PROPERTIES COST 100 ENVIRONMENT
    "${python_environment}:${PROJECT_SOURCE_DIR}/examples/recipes:${CMAKE_CURRENT_BINARY_DIR}")
endforeach()
add_test(NAME python_qlora_example COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/bench/large_lora.py
         ${PROJECT_BINARY_DIR} --size=small --host-budget=4MiB)
set_tests_properties(python_qlora_example PROPERTIES COST 100 ENVIRONMENT "${python_environment}")
set_tests_properties(python_ranks PROPERTIES PROCESSORS 2)

# spillway_cuda_test(<name> <card's MiB> <file and arguments> [<variable>=<value>...]) runs a test of
# this folder over the stand-in for CUDA.
function(spillway_cuda_test name card_mib command)
  add_test(NAME StandIn.python_${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${command})
  set_tests_properties(StandIn.python_${name} PROPERTIES COST 100 ENVIRONMENT
    "${python_environment}:${PROJECT_SOURCE_DIR}/bench:${PROJECT_SOURCE_DIR}/examples/recipes;LD_PRELOAD=${stand_in_libraries};STAND_IN_CARDS=1;STAND_IN_CARD_MIB=${card_mib};${ARGN}")
endfunction()

if(TARGET torch_stand_in)
  spillway_cuda_test(cuda 256 cuda_test.py)
  spillway_cuda_test(expandable_segments 256 "cuda_test.py;Sharing"
                     PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True)
  spillway_cuda_test(malloc_async 256 "cuda_test.py;Sharing"
                     PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync)
  spillway_cuda_test(ranks 256 "ranks_test.py;OnGpus")
  spillway_cuda_test(frameworks 4096 "recipes_test.py;Examples" USE_HUB_KERNELS=0)
  spillway_cuda_test(recipes 64 cuda_recipes_test.py)
endif()
