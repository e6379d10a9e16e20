# The package that find_package(Spillway) finds.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Spillway)

get_property(libraries GLOBAL PROPERTY SPILLWAY_LIBRARIES)
list(REMOVE_ITEM libraries spillway_libtorch)
install(TARGETS spillway ${libraries} EXPORT SpillwayCore)
install(EXPORT SpillwayCore NAMESPACE spillway:: DESTINATION ${package_dir})
if(TARGET spillway_libtorch)
  install(TARGETS spillway_libtorch EXPORT SpillwayLibTorch)
  install(EXPORT SpillwayLibTorch NAMESPACE spillway:: DESTINATION ${package_dir})
endif()
install(DIRECTORY include/spillway TYPE INCLUDE)

configure_package_config_file(cmake/SpillwayConfig.cmake.in SpillwayConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(SpillwayConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/SpillwayConfig.cmake
              ${PROJECT_BINARY_DIR}/SpillwayConfigVersion.cmake
              cmake/SpillwayDependencies.cmake cmake/FindLibTorch.cmake
        DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME spillway-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
