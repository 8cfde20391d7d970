# Installs the library, its headers and the files that find_package(brickwork) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/brickwork)
install(TARGETS brickwork EXPORT brickwork INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/brickwork TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT brickwork NAMESPACE brickwork:: FILE brickworkTargets.cmake DESTINATION ${package_dir})

string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_release "${CMAKE_CUDA_COMPILER_VERSION}")
string(REGEX MATCH "^[0-9]+" cuda_major "${cuda_release}")
configure_package_config_file(cmake/brickworkConfig.cmake.in package/brickworkConfig.cmake
                              INSTALL_DESTINATION ${package_dir} NO_SET_AND_CHECK_MACRO)
# Before 1.0, a minor release may change the API.
write_basic_package_version_file(package/brickworkConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
