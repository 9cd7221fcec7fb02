gemmsmith_test(plan_test indexer_test.cpp plan_test.cpp schedule_test.cpp)
