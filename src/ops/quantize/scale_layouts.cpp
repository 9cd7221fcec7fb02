#include "ops/quantize/scale_layouts.h"

#include <bit>
#include <limits>
#include <string_view>

#include "backends/cpu/scales.h"
#include "backends/cpu/subproblems.h"
#include "backends/generic/scales.h"
#include "core/settings.h"
#include "dispatch/verify/host_copy.h"
#include "ops/args/argument.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/host_lengths.h"
#include "ops/settings.h"

namespace gemmsmith::ops {
namespace {

constexpr int kTmaAlignmentBytes = 16;

Argument checked_plain_scales(const char* call, const Tensor& tensor) {
    const Argument sf(call, "sf", tensor);
    sf.require_rank(tensor.rank < 3 ? 2 : 3, "[mn, S], or [G, mn, S] with groups");
    if (std::string_view(call) == kTransposeScales) {
        sf.require_dtype({DType::kFP32});
    } else {
        sf.require_dtype({DType::kFP32, DType::kUInt8, DType::kUE8M0});
    }
    return sf;
}

void require_group_layout(const Argument& layout, const Argument& sf) {
    layout.require_rank(1, "[G]");
    layout.require_dtype({DType::kInt32});
    layout.require_device_of(sf);
}

void require_positive(const char* call, const char* name, std::int64_t value) {
    if (value < 1 || value > kMaxExtent) {
        refuse(call, name, " is ", value, ", but must be from 1 to ", kMaxExtent, ". It is usually 128.");
    }
}

bool has_elements(const Argument& argument) {
    return argument.groups() > 0 && argument.rows() > 0 && argument.columns() > 0;
}

// An input with no elements is never read, and need not have memory.
Matrix checked_if_read(const Argument& input, const Argument& out) {
    return has_elements(input) ? checked_input(input, out) : Matrix{};
}

const int* checked_layout_values(const Argument& layout, const Argument& out) {
    layout.require_contiguous_rows();
    return static_cast<const int*>(checked_if_read(layout, out).data);
}

ScaleMatrix scale_matrix(const Matrix& matrix, std::int64_t columns) {
    return {.data = static_cast<u32*>(matrix.data),
            .group_stride = matrix.group_stride,
            .row_stride = matrix.row_stride,
            .column_stride = matrix.column_stride,
            .columns = static_cast<int>(columns)};
}

// `out` must be like `sf`, but for its dtype and its columns along K. Empty when it has no elements.
std::optional<ScaleCopy> checked_copy(const Argument& sf, const Argument& out, DType dtype, std::int64_t columns) {
    out.require_rank(sf.tensor().rank, "of the rank of sf");
    out.require_dtype({dtype}, "Pass an output of that dtype.");
    out.require_device_of(sf);
    if (const Shape needed = out.shape_for(sf.groups(), sf.rows(), columns); !out.has_shape(needed)) {
        refuse(sf.call(), "out has shape ", out.shape(), ", but sf is ", sf.shape(), ", and the result is ",
               needed.list(), ". Pass an output of that shape.");
    }
    if (!has_elements(out)) {
        return std::nullopt;
    }
    out.require_addressable();
    out.require_distinct_elements();
    return ScaleCopy{.source = scale_matrix(checked_if_read(sf, out), sf.columns()),
                     .target = scale_matrix(out.matrix(), columns),
                     .groups = static_cast<int>(sf.groups()),
                     .rows = static_cast<int>(sf.rows())};
}

// For GEMMSMITH_CHECK. Rows between groups may hold anything, so scales with a psum_layout are not examined.
void require_powers_of_two(const Argument& sf, const CallContext& context) {
    const Reader reader(sf.call(), sf.tensor().device, context.stream);
    if (check_level() == CheckLevel::kNone || settings.compiles_only || !reader.can_read()) {
        return;
    }
    for (std::int64_t group = 0; group < sf.groups(); ++group) {
        HostMatrix scales = HostMatrix::copy(cpu::shifted(sf.matrix(), group, 0, 0), sf.rows(), sf.columns(), reader);
        for (std::int64_t row = 0; row < sf.rows(); ++row) {
            for (const float scale : scales.row(row, sf.columns())) {
                if (!packs_exactly(std::bit_cast<u32>(scale))) {
                    refuse(sf.call(), "sf holds ", scale, " in row ", row, " of matrix ", group,
                           ", but packed scales are powers of two from 2^-127 on. Quantise with ue8m0=True, or keep "
                           "them as float32, as disable_ue8m0_cast=True does.");
                }
            }
        }
    }
}

ByteScaleCopy byte_packing(const ScaleConversion& conversion) {
    const auto& [source, target, groups, rows] = conversion.copy;
    return {.source = {.data = reinterpret_cast<const unsigned char*>(source.data),
                       .group_stride = source.group_stride,
                       .line_stride = source.row_stride,
                       .step = source.column_stride,
                       .groups = groups,
                       .lines = rows,
                       .length = source.columns},
            .target = target,
            .packs = true,
            .clears_gaps = conversion.clears_gaps,
            .row_ends = conversion.row_ends};
}

template <typename Job>
void run_on_its_device(const Job& job, const Argument& out, const CallContext& context) {
    const Device device = out.tensor().device;
    if (device.kind == Device::Kind::kCpu) {
        ++counters.cpu_calls;
        cpu::move_scales(job);
    } else {
        engine::move_scales(out.call(), job, device.ordinal, context.stream);
    }
}

}  // namespace

std::int64_t get_tma_aligned_size(std::int64_t x, std::int64_t element_size) {
    constexpr const char* kCall = "get_tma_aligned_size";
    constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max() - kTmaAlignmentBytes;
    if (element_size < 1 || kTmaAlignmentBytes % element_size != 0) {
        refuse(kCall, "element_size is ", element_size, ", but must be 1, 2, 4, 8 or 16. Give it in bytes.");
    }
    if (x < 0 || x > kLargest) {
        refuse(kCall, "x is ", x, ", but must be a number of elements from 0 to ", kLargest, ".");
    }
    return round_up(x, kTmaAlignmentBytes / element_size);
}

void check_plain_scales(const char* call, const Tensor& sf) {
    checked_plain_scales(call, sf);
}

void transpose_scales(const char* call, const Tensor& sf, const Tensor& out, const CallContext& context) {
    const Argument source = checked_plain_scales(call, sf);
    const Argument target(call, "out", out);
    if (const auto copy = checked_copy(source, target, DType::kFP32, source.columns())) {
        run_on_its_device(ScaleConversion{.copy = *copy}, target, context);
    }
}

void pack_scales(const char* call, const Tensor& sf, const std::optional<Tensor>& psum_layout, const Tensor& out,
                 const CallContext& context) {
    const Argument source = checked_plain_scales(call, sf);
    const Argument target(call, "out", out);
    std::optional<Argument> ends;
    if (psum_layout) {
        require_group_layout(ends.emplace(call, "psum_layout", *psum_layout), source);
        if (source.groups() > 1) {
            refuse(call, "sf has shape ", source.shape(),
                   ", but psum_layout describes the rows of one matrix. Pass [mn, S] scales, or no layout.");
        }
    }
    const auto copy = checked_copy(source, target, DType::kInt32, ceil_div(source.columns(), kScalesPerWord));
    if (!copy) {
        return;
    }
    ScaleConversion conversion{.copy = *copy, .packs = true, .clears_gaps = ends.has_value()};
    if (ends) {
        conversion.row_ends = {.layout = checked_layout_values(*ends, target),
                               .count = static_cast<int>(ends->columns()),
                               .alignment = settings.contiguous_alignment};
    }
    if (is_scale_byte(sf.dtype)) {
        run_on_its_device(byte_packing(conversion), target, context);
        return;
    }
    if (!ends) {
        require_powers_of_two(source, context);
    }
    run_on_its_device(conversion, target, context);
}

std::int64_t k_grouped_packed_rows(const KGroupedScales& scales) {
    const char* call = kPackKGroupedScales;
    const Argument sf(call, "sf", scales.sf, /*transposed=*/true);
    sf.require_rank(2, "[S, mn]");
    sf.require_dtype({DType::kFP32});
    const Argument layout(call, "grouped_layout", scales.groups.grouped_layout);
    require_group_layout(layout, sf);
    require_positive(call, "gran_k", scales.gran_k);
    require_positive(call, "k_alignment", scales.k_alignment);
    const auto lengths = checked_lengths(scales.groups, layout.columns(), layout,
                                         {.value = scales.k_alignment, .name = "k_alignment"}, scales.gran_k);
    if (!lengths) {
        return most_words(sf.columns(), layout.columns());
    }
    if (!lengths->blocks.hold(sf.columns())) {
        refuse(call, "sf has shape ", sf.shape(), ", but the lengths in ks_cpu need ", lengths->blocks,
               " rows. Start a new block of gran_k, ", scales.gran_k, ", with each group.");
    }
    return lengths->words.most;
}

void pack_k_grouped_scales(const KGroupedScales& scales, const Tensor& out, const CallContext& context) {
    const char* call = kPackKGroupedScales;
    const std::int64_t words = k_grouped_packed_rows(scales);
    const Argument source(call, "sf", scales.sf, /*transposed=*/true);
    const Argument target(call, "out", out, /*transposed=*/true);
    const auto copy = checked_copy(source, target, DType::kInt32, words);
    if (!copy) {
        return;
    }
    const Argument layout(call, "grouped_layout", scales.groups.grouped_layout);
    const KAlignment alignment{.value = scales.k_alignment, .name = "k_alignment"};
    // Only the device need know where the groups end, so it decides whether scales of whole aligned runs are padded.
    const bool pads_if_room = may_be_padded(scales.groups, alignment.value, scales.gran_k) &&
                              source.columns() * scales.gran_k % alignment.value == 0;
    const bool padded = pads_if_room || said_to_be_padded(call, scales.groups, alignment, scales.gran_k);
    const BlockGroups groups{.layout = checked_layout_values(layout, target),
                             .grouping = scales.groups.use_psum_layout ? Grouping::kKEnds : Grouping::kKLengths,
                             .count = static_cast<int>(layout.columns()),
                             .alignment = static_cast<int>(scales.k_alignment),
                             .k = kMaxExtent,
                             .block_size = static_cast<int>(scales.gran_k),
                             .scale_alignment = padded ? static_cast<int>(alignment.value) : 1,
                             .pads_if_room = pads_if_room};

    run_on_its_device(GroupPacking{.copy = *copy, .groups = groups}, target, context);
}

}  // namespace gemmsmith::ops
