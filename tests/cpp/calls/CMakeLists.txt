add_library(grouped_case STATIC grouped_case.cpp)
target_link_libraries(grouped_case PUBLIC gemmsmith_internal)

gemmsmith_test(calls_test checks_test.cpp cpu_gemm_test.cpp float_formats_test.cpp grouped_checks_test.cpp
               grouped_test.cpp overlap_test.cpp settings_test.cpp)
target_link_libraries(calls_test PRIVATE grouped_case)

# An RPATH, unlike a RUNPATH, makes the stand-in win over a real driver in LD_LIBRARY_PATH.
gemmsmith_test(gpu_check_test gpu_check_test.cpp)
target_link_libraries(gpu_check_test PRIVATE grouped_case runtime_test_support stand_in_driver)
target_link_options(gpu_check_test PRIVATE LINKER:--disable-new-dtags)

if(TARGET gemmsmith)
    gemmsmith_test(c_api_test c_api_grouped_test.cpp c_api_test.cpp)
    target_link_libraries(c_api_test PRIVATE gemmsmith)

    add_test(NAME CApi.GemmsRunCheckedAndDeterministic
             COMMAND ${CMAKE_COMMAND} -E env GEMMSMITH_CHECK=2 GEMMSMITH_DETERMINISTIC=1 $<TARGET_FILE:c_api_test>
                     --gtest_filter=CApiGemms.*)
    add_test(NAME CApi.ExportsWhatTheHeaderDeclares
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:gemmsmith>
                     -DHEADERS=${PROJECT_SOURCE_DIR}/include/gemmsmith
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
    add_test(NAME CApi.ExampleRunsAgainstAMovedInstall
             COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/c
                     -DWORK=${CMAKE_CURRENT_BINARY_DIR}/package -DGENERATOR=${CMAKE_GENERATOR}
                     -DCOMPILER=${CMAKE_C_COMPILER} -DSANITIZE=${GEMMSMITH_SANITIZE}
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
endif()
