gemmsmith_test(calls_test checks_test.cpp cpu_gemm_test.cpp float_formats_test.cpp grouped_case.cpp
               grouped_checks_test.cpp grouped_test.cpp overlap_test.cpp settings_test.cpp)

if(TARGET gemmsmith)
    gemmsmith_test(c_api_test c_api_grouped_test.cpp c_api_test.cpp)
    target_link_libraries(c_api_test PRIVATE gemmsmith)

    add_test(NAME CApi.ProductsRunCheckedAndDeterministic
             COMMAND ${CMAKE_COMMAND} -E env GEMMSMITH_CHECK=2 GEMMSMITH_DETERMINISTIC=1 $<TARGET_FILE:c_api_test>
                     --gtest_filter=CApiProducts.*)
    add_test(NAME CApi.ExportsWhatTheHeaderDeclares
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:gemmsmith>
                     -DHEADER=${PROJECT_SOURCE_DIR}/include/gemmsmith/gemmsmith.h
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
    add_test(NAME CApi.ExampleRunsAgainstAMovedInstall
             COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/c
                     -DWORK=${CMAKE_CURRENT_BINARY_DIR}/package -DGENERATOR=${CMAKE_GENERATOR}
                     -DCOMPILER=${CMAKE_C_COMPILER} -DSANITIZE=${GEMMSMITH_SANITIZE}
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
endif()
