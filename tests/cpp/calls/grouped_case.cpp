#include "tests/cpp/calls/grouped_case.h"

#include <cmath>

#include "backends/cpu/float_formats.h"
#include "core/settings.h"
#include "ops/settings.h"

namespace gemmsmith {
namespace {

constexpr unsigned char kNanByte = 0xFF;  // all ones is NaN in every format
constexpr int kGuardBytes = 64;

template <typename T>
T& at(const Tensor& tensor, std::int64_t group, std::int64_t row, std::int64_t column) {
    const std::int64_t offset = (tensor.rank == 3 ? group * tensor.strides[0] : 0) +
                                row * tensor.strides[tensor.rank - 2] + column * tensor.strides[tensor.rank - 1];
    return *reinterpret_cast<T*>(static_cast<char*>(tensor.data) + offset * bytes_of(tensor.dtype));
}

void transpose(Tensor& tensor) {
    std::swap(tensor.shape[tensor.rank - 2], tensor.shape[tensor.rank - 1]);
    std::swap(tensor.strides[tensor.rank - 2], tensor.strides[tensor.rank - 1]);
}

}  // namespace

float element(const Tensor& tensor, std::int64_t group, std::int64_t row, std::int64_t column) {
    switch (tensor.dtype) {
        case DType::kE4M3:
            return cpu::from_e4m3(at<std::uint8_t>(tensor, group, row, column));
        case DType::kE5M2:
            return cpu::from_e5m2(at<std::uint8_t>(tensor, group, row, column));
        case DType::kBF16:
            return cpu::from_bf16(at<std::uint16_t>(tensor, group, row, column));
        case DType::kFP16:
            return cpu::from_fp16(at<std::uint16_t>(tensor, group, row, column));
        default:
            return at<float>(tensor, group, row, column);
    }
}

// Rounds to 16 bits, and truncates to 8.
void set_element(const Tensor& tensor, std::int64_t group, std::int64_t row, std::int64_t column, float value) {
    if (tensor.dtype == DType::kE4M3) {
        const unsigned half = cpu::to_fp16(value / 256);  // the exponent biases differ by 8
        at<std::uint8_t>(tensor, group, row, column) = ((half >> 8) & 0x80U) | ((half >> 7) & 0x7FU);
    } else if (tensor.dtype == DType::kE5M2) {
        at<std::uint8_t>(tensor, group, row, column) = cpu::to_fp16(value) >> 8;
    } else if (tensor.dtype == DType::kFP32) {
        at<float>(tensor, group, row, column) = value;
    } else {
        at<std::uint16_t>(tensor, group, row, column) =
            tensor.dtype == DType::kBF16 ? cpu::to_bf16(value) : cpu::to_fp16(value);
    }
}

GroupedCase::GroupedCase(Grouping kind, unsigned seed, bool reals) : kind_(kind), random_(seed) {
    call_ = {.name = "test_gemm", .inputs = between(0, 2) > 0 ? ops::Inputs::kFP8 : ops::Inputs::k16Bit};
    draw_layout();
    draw_operands(reals);
    work_out_result();
    reshape_for_the_call();
}

GemmProblem GroupedCase::describe() const {
    const Tensor entries{.data = const_cast<std::int32_t*>(layout.data()),
                         .dtype = DType::kInt32,
                         .rank = 1,
                         .shape = {std::ssize(layout)},
                         .strides = {1}};
    const int usual_alignment = settings.contiguous_alignment;
    ops::set_mk_alignment_for_contiguous_layout(alignment_);
    std::optional<GemmProblem> problem;
    if (kind_ == Grouping::kNone) {
        problem = ops::describe(ops::DenseCall{call_}, arguments_);
    } else if (kind_ == Grouping::kMasked) {
        problem = ops::describe(ops::MaskedCall{call_}, arguments_, {entries});
    } else if (groups_rows(kind_)) {
        problem = ops::describe(ops::ContiguousCall{call_}, arguments_, {entries, kind_ == Grouping::kRowEnds});
    } else {
        problem = ops::describe(ops::KGroupedCall{call_}, arguments_, {entries, ks_cpu, kind_ == Grouping::kKEnds});
    }
    ops::set_mk_alignment_for_contiguous_layout(usual_alignment);
    return problem.value();
}

int GroupedCase::between(int least, int most) {
    return std::uniform_int_distribution(least, most)(random_);
}

void GroupedCase::draw_layout() {
    const auto add_rows = [&](int d_group, int first, int end, int b_group) {
        for (int row = first; row < end; ++row) {
            rows_.push_back({d_group, row, b_group, 0, k_, 0});
        }
    };
    if (kind_ == Grouping::kNone) {
        add_rows(0, 0, m_, 0);
    } else if (kind_ == Grouping::kRowIndices) {
        m_ *= 3;
        for (int row = 0; row < m_; ++row) {
            layout.push_back(row > 0 && between(0, 2) > 0 ? layout.back() : between(-1, groups_ - 1));
            add_rows(0, row, row + 1, layout.back());
        }
    } else if (kind_ == Grouping::kMasked) {
        for (int group = 0; group < groups_; ++group) {
            layout.push_back(between(0, m_));
            add_rows(group, 0, layout.back(), group);
        }
    } else if (kind_ == Grouping::kRowEnds) {
        int first = 0;
        for (int group = 0; group < groups_; ++group) {
            layout.push_back(first + std::max(0, between(-3, 12)));
            add_rows(0, first, layout.back(), group);
            first = round_up(layout.back(), alignment_);
            add_rows(0, layout.back(), first, -1);
        }
        m_ = std::max(1, between(layout.back(), first + 9));
        std::erase_if(rows_, [&](const Row& row) { return row.row >= m_; });
    } else {
        const bool ends = kind_ == Grouping::kKEnds;
        k_ = 0;
        blocks_ = 0;
        for (int group = 0; group < groups_; ++group) {
            const int length = std::max(0, between(-60, 270));
            for (int row = 0; row < m_; ++row) {
                rows_.push_back({group, row, 0, k_, length, blocks_});
            }
            layout.push_back(ends ? k_ + length : length);
            ks_cpu.push_back(ends ? round_up(length, alignment_) : length);
            k_ += static_cast<int>(ks_cpu.back());
            blocks_ += ceil_div(length, 128);
        }
        if (between(0, 1) == 0) {
            ks_cpu.clear();
            k_ += between(0, 5);
            blocks_ += between(0, 1);
        }
    }
}

Tensor GroupedCase::allocate(DType dtype, std::optional<int> groups, int rows, int columns, bool row_major) {
    const bool by_rows = row_major || between(0, 1) == 0;
    const std::int64_t pitch = (by_rows ? columns : rows) + between(0, 3);
    const std::int64_t group_stride = pitch * (by_rows ? rows : columns) + between(0, 3);
    Bytes& bytes = buffers_.emplace_back(
        groups.value_or(1) * group_stride * bytes_of(dtype) + kGuardBytes + kGuardBytes, kNanByte);
    const std::int64_t row_stride = by_rows ? pitch : 1;
    const std::int64_t column_stride = by_rows ? 1 : pitch;
    if (groups) {
        return {&bytes[kGuardBytes], dtype, {}, 3, {*groups, rows, columns}, {group_stride, row_stride, column_stride}};
    }
    return {&bytes[kGuardBytes], dtype, {}, 2, {rows, columns}, {row_stride, column_stride}};
}

// Only what some row uses is filled in, so padding, gaps and spare room hold NaN.
void GroupedCase::draw_operands(bool reals) {
    const auto groups_if = [&](bool grouped) { return grouped ? std::optional(groups_) : std::nullopt; };
    const auto fill = [&](const Tensor& tensor, int group, int row, int first, int count) {
        for (int column = first; column < first + count; ++column) {
            set_element(tensor, group, row, column,
                        reals ? std::normal_distribution<float>()(random_) : static_cast<float>(between(-3, 3)));
        }
    };
    const bool fp8 = call_.inputs == ops::Inputs::kFP8;
    const DType wide = between(0, 1) == 0 ? DType::kBF16 : DType::kFP16;
    const auto input_type = [&] { return fp8 ? std::array{DType::kE4M3, DType::kE5M2}[between(0, 1)] : wide; };
    const auto a_groups = groups_if(kind_ == Grouping::kMasked);
    const auto b_groups = groups_if(groups_rows(kind_));
    arguments_.a = allocate(input_type(), a_groups, m_, k_, false);
    arguments_.b = allocate(input_type(), b_groups, n_, k_, false);
    const Tensor a_scales = allocate(DType::kFP32, a_groups, m_, blocks_, false);
    const Tensor b_scales = allocate(DType::kFP32, b_groups, ceil_div(n_, b_rows_per_scale_), blocks_, false);
    if (fp8) {
        arguments_.a_scales = a_scales;
        arguments_.b_scales = b_scales;
        if (b_rows_per_scale_ != (groups_k(kind_) ? 1 : 128)) {
            arguments_.recipe.both = {1, b_rows_per_scale_, 128};
        }
    }
    for (const Row& row : rows_) {
        if (row.b_group < 0) {
            continue;
        }
        fill(arguments_.a, row.d_group, row.row, row.first_k, row.length);
        fill(a_scales, row.d_group, row.row, row.first_block, ceil_div(row.length, 128));
        const bool b_is_new = row.length > 0 && std::isnan(element(arguments_.b, row.b_group, 0, row.first_k));
        for (int column = 0; b_is_new && column < n_; ++column) {
            fill(arguments_.b, row.b_group, column, row.first_k, row.length);
            fill(b_scales, row.b_group, column / b_rows_per_scale_, row.first_block, ceil_div(row.length, 128));
        }
    }

    const DType output = std::array{DType::kBF16, DType::kFP16, DType::kFP32}[between(0, 2)];
    const auto d_groups = groups_if(kind_ == Grouping::kMasked || groups_k(kind_));
    arguments_.alpha = between(0, 1) == 0 ? 1 : 0.5;
    arguments_.d = allocate(output, d_groups, m_, n_, true);
    output_ = &buffers_.back();
    if (!groups_rows(kind_) && between(0, 2) > 0) {
        arguments_.c = between(0, 1) == 0 ? arguments_.d : allocate(output, d_groups, m_, n_, true);
        for (const Row& row : rows_) {
            fill(*arguments_.c, row.d_group, row.row, 0, n_);
        }
    }
    if (kind_ == Grouping::kNone && between(0, 1) == 0) {
        arguments_.bias = allocate(wide, std::nullopt, 1, n_, false);
        fill(*arguments_.bias, 0, 0, 0, n_);
    }
}

void GroupedCase::work_out_result() {
    expected_ = *output_;
    Tensor d = arguments_.d;
    d.data = &expected_[kGuardBytes];
    for (const Row& row : rows_) {
        for (int column = 0; column < n_; ++column) {
            double sum = 0;
            for (int k = 0; row.b_group >= 0 && k < row.length; ++k) {
                double term = element(arguments_.a, row.d_group, row.row, row.first_k + k) *
                              element(arguments_.b, row.b_group, column, row.first_k + k);
                if (arguments_.a_scales) {
                    const int block = row.first_block + k / 128;
                    term *= element(*arguments_.a_scales, row.d_group, row.row, block) *
                            element(*arguments_.b_scales, row.b_group, column / b_rows_per_scale_, block);
                }
                sum += term;
            }
            sum *= arguments_.alpha;
            sum += arguments_.c ? element(*arguments_.c, row.d_group, row.row, column) : 0;
            sum += arguments_.bias ? element(*arguments_.bias, 0, 0, column) : 0;
            set_element(d, row.d_group, row.row, column, static_cast<float>(sum));
        }
    }
}

// So far every tensor has the shape of an nt call.
void GroupedCase::reshape_for_the_call() {
    using ops::Suffix;
    if (kind_ == Grouping::kNone) {
        call_.suffix = std::array{Suffix::kNT, Suffix::kNN, Suffix::kTN, Suffix::kTT}[between(0, 3)];
    } else if (groups_rows(kind_)) {
        call_.suffix = kind_ == Grouping::kMasked || between(0, 1) == 0 ? Suffix::kNT : Suffix::kNN;
    } else if (kind_ == Grouping::kKLengths && arguments_.a_scales && between(0, 1) == 0) {
        call_.suffix = Suffix::kNT;
        arguments_.a = packed(arguments_.a);
        arguments_.b = packed(arguments_.b);
    } else {
        call_.suffix = Suffix::kTN;
    }
    const auto transpose_pair = [](Tensor& values, std::optional<Tensor>& scales) {
        transpose(values);
        if (scales) {
            transpose(*scales);
        }
    };
    if (call_.suffix == Suffix::kTN || call_.suffix == Suffix::kTT) {
        transpose_pair(arguments_.a, arguments_.a_scales);
    }
    if (call_.suffix == Suffix::kTN || call_.suffix == Suffix::kNN) {
        transpose_pair(arguments_.b, arguments_.b_scales);
    }
    if (auto& bias = arguments_.bias) {
        bias = Tensor{bias->data, bias->dtype, {}, 1, {n_}, {bias->strides[1]}};
    }
}

Tensor GroupedCase::packed(const Tensor& values) {
    Bytes& bytes = buffers_.emplace_back(values.shape[0] * k_, kNanByte);
    std::size_t next = 0;
    int first = 0;
    for (const int length : layout) {
        for (int row = 0; row < values.shape[0]; ++row) {
            for (int k = first; k < first + length; ++k) {
                bytes[next++] = at<std::uint8_t>(values, 0, row, k);
            }
        }
        first += length;
    }
    return {bytes.data(), values.dtype, {}, 1, {std::ssize(bytes)}, {1}};
}

}  // namespace gemmsmith
