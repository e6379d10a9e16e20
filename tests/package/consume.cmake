# Copies consumer/ and the compatibility programs out of the checkout, and lets them get Spillway in
# one WAY: from CPack's tarball, by add_subdirectory, or by FetchContent from git.

execute_process(COMMAND mktemp -d /var/tmp/spillway-consumer-XXXXXX OUTPUT_VARIABLE scratch
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ECHO STDOUT RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    file(REMOVE_RECURSE ${scratch})
    message(FATAL_ERROR "that command failed: ${status}")
  endif()
endfunction()

file(COPY ${CMAKE_CURRENT_LIST_DIR}/consumer DESTINATION ${scratch})
file(COPY ${SOURCE_DIR}/tests/compatibility/ DESTINATION ${scratch}/consumer FILES_MATCHING PATTERN *.cc)
if(WAY STREQUAL tarball)
  run(${CMAKE_CPACK_COMMAND} --config ${BUILD_DIR}/CPackConfig.cmake -B ${scratch}/packed)
  file(GLOB tarball ${scratch}/packed/spillway-${VERSION}-*.tar.gz)
  file(ARCHIVE_EXTRACT INPUT ${tarball} DESTINATION ${scratch}/unpacked)
  file(REMOVE_RECURSE ${scratch}/packed)
  file(GLOB prefix ${scratch}/unpacked/*)
  if(WITH_COMMAND)
    run(${prefix}/bin/spillway plan --params 1M --dir ${scratch})
  endif()
  set(options -DCMAKE_PREFIX_PATH=${prefix} -DVERSION=${VERSION} -DWITH_LIBTORCH=${WITH_LIBTORCH})
elseif(WAY STREQUAL subdirectory)
  set(options -DCHECKOUT=${SOURCE_DIR} -DSPILLWAY_CUDA=OFF -DSPILLWAY_LIBTORCH=OFF)
else()
  execute_process(COMMAND git -C ${SOURCE_DIR} rev-parse HEAD OUTPUT_VARIABLE commit
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(options -DURL=file://${SOURCE_DIR} -DCOMMIT=${commit})
endif()
run(${CMAKE_COMMAND} -S ${scratch}/consumer -B ${scratch}/build -G ${GENERATOR}
    -DCMAKE_CXX_COMPILER=${COMPILER} ${options})

# FetchContent only clones and then calls add_subdirectory, so one build of the library serves both.
if(NOT WAY STREQUAL git)
  run(${CMAKE_COMMAND} --build ${scratch}/build --parallel 2)
  run(${CMAKE_CTEST_COMMAND} --test-dir ${scratch}/build --output-on-failure --no-tests=error)
endif()
file(REMOVE_RECURSE ${scratch})
