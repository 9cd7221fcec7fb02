file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(gemmsmith_internal PRIVATE ${sources})
