#include "core/memo.h"

#include <gtest/gtest.h>

#include <memory>

namespace gemmsmith::test {
namespace {

TEST(Memo, NeverHoldsMoreThanItsCapacity) {
    const auto shared = std::make_shared<int>();
    Memo<int, std::shared_ptr<int>, std::hash<int>, 3> memo;
    for (int key = 0; key < 10; ++key) {
        EXPECT_EQ(memo.find(key), nullptr);
        const auto* kept = &memo.keep(key, shared);
        EXPECT_EQ(memo.find(key), kept);
        EXPECT_EQ(shared.use_count() - 1, key % 3 + 1);
    }
}

}  // namespace
}  // namespace gemmsmith::test
