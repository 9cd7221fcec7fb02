gemmsmith_test(plan_test epilogue_test.cpp fusion_test.cpp indexer_test.cpp packed_test.cpp plan_test.cpp
    schedule_test.cpp)
