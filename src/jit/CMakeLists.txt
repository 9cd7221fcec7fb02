file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
    ${PROJECT_SOURCE_DIR}/kernels/*.h ${PROJECT_SOURCE_DIR}/kernels/*.cuh)

# The list is rewritten only when it changes, so that removing a file also embeds the rest again.
set(kernel_list ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.txt)
list(JOIN kernel_files "\n" kernel_lines)
file(CONFIGURE OUTPUT ${kernel_list} CONTENT "${kernel_lines}\n" @ONLY)

set(embed_script ${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
list(TRANSFORM kernel_files PREPEND ${PROJECT_SOURCE_DIR}/)
add_custom_command(
    OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DLIST=${kernel_list} -DOUTPUT=${embedded} -P ${embed_script}
    DEPENDS ${embed_script} ${kernel_list} ${kernel_files}
    COMMENT "Embedding the kernel sources"
    VERBATIM)
# The library is defined in another folder, which sees this command only through a target.
add_custom_target(gemmsmith_embedded DEPENDS ${embedded})
add_dependencies(gemmsmith_internal gemmsmith_embedded)

target_sources(gemmsmith_internal PRIVATE ${embedded})

# Code that edits cubins gets the hash of its own source, for its part of the cache key.
file(GLOB patchers ${PROJECT_SOURCE_DIR}/src/backends/*/cubin_patch.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patchers})
foreach(patcher ${patchers})
    file(SHA256 ${patcher} hash)
    set_property(SOURCE ${patcher} TARGET_DIRECTORY gemmsmith_internal
        APPEND PROPERTY COMPILE_DEFINITIONS GEMMSMITH_PATCHER_HASH="${hash}")
endforeach()

# A certificate of the sm100 kernels holds only for the host code that planned and bound them too.
file(GLOB certified CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/sm100/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${certified})
set(build ${PROJECT_VERSION})
foreach(source ${certified})
    file(SHA256 ${source} hash)
    string(SHA256 build ${build}${hash})
endforeach()
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/launch/certificate.cpp TARGET_DIRECTORY gemmsmith_internal
    APPEND PROPERTY COMPILE_DEFINITIONS GEMMSMITH_CERTIFIED_BUILD="${build}")
