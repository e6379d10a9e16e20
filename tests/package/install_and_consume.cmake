# Installs BUILD_DIR under SCRATCH_DIR, then builds and runs consumer/ against it.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ECHO STDOUT COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH_DIR})
run(${CMAKE_COMMAND} --install ${BUILD_DIR} --prefix ${SCRATCH_DIR}/installed)
# A package is often used somewhere other than where it was installed.
file(RENAME ${SCRATCH_DIR}/installed ${SCRATCH_DIR}/moved)

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${SCRATCH_DIR}/build -G ${GENERATOR}
    -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${SCRATCH_DIR}/moved
    -DWITH_LIBTORCH=${WITH_LIBTORCH})
run(${CMAKE_COMMAND} --build ${SCRATCH_DIR}/build)
run(${CMAKE_CTEST_COMMAND} --test-dir ${SCRATCH_DIR}/build --output-on-failure --no-tests=error)
file(REMOVE_RECURSE ${SCRATCH_DIR})
