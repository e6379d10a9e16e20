# Under pip, finds the torch that will run the package.
#
# pip builds apart from the installed packages, and a torch that it fetched for the build might be
# another. It hides them through the environment alone, so its interpreter sees them without that.

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(ask "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
foreach(hidden "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
  if(NOT LibTorch_ROOT)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env ${hidden} ${Python3_EXECUTABLE} -c "${ask}"
                    OUTPUT_VARIABLE LibTorch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endforeach()
if(NOT LibTorch_ROOT)
  message(FATAL_ERROR
    "Spillway is built against the torch that will run it, and ${Python3_EXECUTABLE} has none. "
    "Install torch first. An installer that builds in an environment of its own, such as uv, also "
    "needs scikit-build-core installed and --no-build-isolation.")
endif()
find_package(LibTorch 2.11 REQUIRED)
