file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(gemmsmith_internal PRIVATE ${sources})

# Fusing a multiply with an add is free where the product is exact. Elsewhere the bits would depend on the machine.
set_source_files_properties(block_product.cpp TARGET_DIRECTORY gemmsmith_internal
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
set_source_files_properties(gemm.cpp TARGET_DIRECTORY gemmsmith_internal PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
