# A file for each operation, which may call the C library too. See ../calls for the RPATH.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(sources AND TARGET gemmsmith)
    gemmsmith_test(operations_test ${sources})
    target_link_libraries(operations_test PRIVATE gemmsmith runtime_test_support stand_in_driver)
    target_link_options(operations_test PRIVATE LINKER:--disable-new-dtags)
endif()
