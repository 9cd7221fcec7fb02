target_sources(gemmsmith_internal PRIVATE environment.cpp tensor.cpp)
target_sources(gemmsmith_internal PRIVATE fork_safe.cpp shared_library.cpp)
