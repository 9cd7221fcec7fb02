include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(gemmsmith SHARED ${sources})
add_library(gemmsmith::gemmsmith ALIAS gemmsmith)
target_include_directories(gemmsmith PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(gemmsmith PRIVATE GEMMSMITH_BUILD_VERSION="${PROJECT_VERSION}")
target_link_libraries(gemmsmith PRIVATE gemmsmith_internal)
gemmsmith_reuse_precompiled(gemmsmith gemmsmith_internal)
target_link_options(gemmsmith PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# The ABI only grows, so SOVERSION stays as it is whatever the release.
set_target_properties(gemmsmith PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                           LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gemmsmith)
write_basic_package_version_file(gemmsmith-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS gemmsmith EXPORT gemmsmith-targets)
install(EXPORT gemmsmith-targets NAMESPACE gemmsmith:: DESTINATION ${package_folder})
install(FILES ${PROJECT_SOURCE_DIR}/cmake/gemmsmith-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/gemmsmith-config-version.cmake DESTINATION ${package_folder})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/gemmsmith TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
