gemmsmith_test(plan_test schedule_test.cpp)
