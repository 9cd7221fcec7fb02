gemmsmith_test(plan_test plan_test.cpp schedule_test.cpp)
