target_sources(gemmsmith_internal PRIVATE argument.cpp gemm.cpp gemm_parts.cpp overlap.cpp recipe.cpp settings.cpp)
