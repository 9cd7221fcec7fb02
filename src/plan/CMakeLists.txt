target_sources(gemmsmith_internal PRIVATE
    buffering.cpp catalogue.cpp cost_model.cpp grid.cpp kernel.cpp known_gpus.cpp plan.cpp plan_text.cpp
    preparation.cpp request.cpp workload.cpp)
