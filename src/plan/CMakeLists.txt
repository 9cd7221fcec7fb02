target_sources(gemmsmith_internal PRIVATE
    catalogue.cpp cost_model.cpp kernel.cpp known_gpus.cpp plan.cpp plan_text.cpp request.cpp
    workload.cpp)
