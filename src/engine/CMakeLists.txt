target_sources(gemmsmith_internal PRIVATE bind.cpp gemm.cpp gpu_state.cpp inspect.cpp)
