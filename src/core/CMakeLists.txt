target_sources(gemmsmith_internal PRIVATE environment.cpp tensor.cpp)
