// Random calls of every family on the CPU, with small integers, random strides and NaN wherever there is no element.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <random>
#include <vector>

#include "ops/gemm/gemm.h"

namespace gemmsmith {

// An element of a tensor of rank 2 or 3. A matrix has only group 0.
float element(const Tensor& tensor, std::int64_t group, std::int64_t row, std::int64_t column);
void set_element(const Tensor& tensor, std::int64_t group, std::int64_t row, std::int64_t column, float value);

class GroupedCase {
public:
    using Bytes = std::vector<unsigned char>;

    // Everything else about the call is drawn from the seed. With `reals` the data are not integers.
    GroupedCase(Grouping kind, unsigned seed, bool reals = false);
    GroupedCase(const GroupedCase&) = delete;
    GroupedCase& operator=(const GroupedCase&) = delete;

    [[nodiscard]] GemmProblem describe() const;
    // All the memory of d and around it, as it is and as it should be after the call.
    [[nodiscard]] const Bytes& output() const { return *output_; }
    [[nodiscard]] const Bytes& expected_output() const { return expected_; }

    std::vector<std::int32_t> layout;
    std::vector<std::int64_t> ks_cpu;

private:
    // What one row of d is computed from.
    struct Row {
        int d_group;
        int row;
        int b_group;  // -1 for padding
        int first_k;
        int length;
        int first_block;
    };

    int between(int least, int most);
    void draw_layout();
    void draw_operands(bool reals);
    Tensor allocate(DType dtype, std::optional<int> groups, int rows, int columns, bool row_major);
    void work_out_result();
    void reshape_for_the_call();
    Tensor packed(const Tensor& values);

    Grouping kind_;
    std::mt19937 random_;
    std::deque<Bytes> buffers_;
    int groups_ = between(1, 5);
    int alignment_ = between(0, 1) == 0 ? between(1, 20) : 128;
    int m_ = between(1, 12);
    int n_ = between(0, 3) == 0 ? between(129, 140) : between(1, 40);
    int k_ = between(0, 9) == 0 ? 0 : between(1, 270);
    int blocks_ = (k_ + 127) / 128;
    int b_rows_per_scale_ = between(0, 1) == 0 ? 1 : 128;
    ops::GemmCall call_{};
    ops::GemmArguments arguments_;
    std::vector<Row> rows_;
    Bytes* output_ = nullptr;
    Bytes expected_;
};

}  // namespace gemmsmith
