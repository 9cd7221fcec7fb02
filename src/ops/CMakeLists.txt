target_sources(gemmsmith_internal PRIVATE argument.cpp checked_run.cpp dense_gemm.cpp gemm_parts.cpp host_copy.cpp
                                          k_grouped_gemm.cpp layout_check.cpp m_grouped_gemm.cpp overlap.cpp recipe.cpp
                                          result_check.cpp run.cpp settings.cpp)
