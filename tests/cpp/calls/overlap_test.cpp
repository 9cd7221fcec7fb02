#include "ops/args/overlap.h"

#include <gtest/gtest.h>

#include <bitset>
#include <random>

namespace gemmsmith {
namespace {

constexpr int kBytes = 2048;

// overlap() reads no data, so any address will do.
void* address(std::uintptr_t value) {
    return reinterpret_cast<void*>(value);
}

std::bitset<kBytes> bytes_covered(const Tensor& tensor) {
    std::bitset<kBytes> bytes;
    for (int byte = 0; byte < bytes_of(tensor.dtype); ++byte) {
        bytes.set(reinterpret_cast<std::uintptr_t>(tensor.data) + byte);
    }
    for (int dimension = 0; dimension < tensor.rank; ++dimension) {
        for (int step = 1; step < tensor.shape[dimension]; ++step) {
            bytes |= bytes << (tensor.strides[dimension] * bytes_of(tensor.dtype));
        }
    }
    return bytes;
}

TEST(Overlap, AgreesWithMarkingEveryByte) {
    std::mt19937 random(1);
    const auto random_tensor = [&] {
        constexpr std::array kTypes = {DType::kE4M3, DType::kBF16, DType::kFP32};
        Tensor tensor{.data = address(random() % 100), .dtype = kTypes[random() % 3]};
        tensor.rank = static_cast<int>(1 + random() % Tensor::kMaxRank);
        for (int dimension = 0; dimension < tensor.rank; ++dimension) {
            tensor.shape[dimension] = static_cast<int>(1 + random() % 5);
            tensor.strides[dimension] = static_cast<int>(random() % 25);
        }
        return tensor;
    };
    constexpr int kRounds = 20000;
    int overlapping = 0;
    for (int round = 0; round < kRounds; ++round) {
        const Tensor first = random_tensor();
        const Tensor second = random_tensor();
        const bool expected = (bytes_covered(first) & bytes_covered(second)).any();
        ASSERT_EQ(ops::overlap(first, second), expected) << "round " << round;
        overlapping += expected ? 1 : 0;
    }
    EXPECT_GT(overlapping, kRounds / 4);
    EXPECT_LT(overlapping, kRounds * 3 / 4);
}

TEST(Overlap, SeparatesColumnSlicesOfAnyHeight) {
    const Tensor left{.data = address(4096), .rank = 2, .shape = {1 << 30, 100}, .strides = {256, 1}};
    Tensor right{.data = address(4096 + 400), .rank = 2, .shape = {1 << 30, 156}, .strides = {256, 1}};
    EXPECT_FALSE(ops::overlap(left, right));
    EXPECT_FALSE(ops::overlap(right, left));
    right.shape[1] = 157;
    EXPECT_TRUE(ops::overlap(left, right));
}

}  // namespace
}  // namespace gemmsmith
