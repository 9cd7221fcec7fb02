target_sources(gemmsmith_internal PRIVATE environment.cpp fork_safe.cpp shared_library.cpp tensor.cpp)
