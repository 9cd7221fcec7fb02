# find_package(gemmsmith) defines gemmsmith::gemmsmith. It needs no other package: CUDA is opened at run time.
include("${CMAKE_CURRENT_LIST_DIR}/gemmsmith-targets.cmake")
