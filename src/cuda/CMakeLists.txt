target_sources(gemmsmith_internal PRIVATE device.cpp driver.cpp kernel.cpp scratch.cpp stream.cpp tensor_map.cpp)
