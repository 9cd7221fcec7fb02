#include "ops/quantize/quantize.h"

#include <limits>
#include <utility>

#include "backends/cpu/quantize.h"
#include "backends/generic/quantize.h"
#include "kernels/common/ue8m0.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/overlap.h"

namespace gemmsmith::ops {
namespace {

// The tensors of one result.
struct Result {
    Argument data;
    Argument scales;
};

ScaleSpan checked_span(const char* call, const std::array<std::int64_t, 2>& block) {
    const auto [rows, columns] = block;
    const std::int64_t length = std::max(rows, columns);
    if (std::min(rows, columns) == 1 && (length == kScaleBlock || length == kMxScaleBlock)) {
        return rows == 1 ? ScaleSpan::kAlongRow : ScaleSpan::kAlongColumn;
    }
    if (rows != kScaleBlock || columns != kScaleBlock) {
        refuse(call, "block is (", rows, ", ", columns, "). Use (1, 128), (1, 32), (128, 1), (32, 1) or (128, 128).");
    }
    return ScaleSpan::kSquare;
}

ScaleSpan transposed(ScaleSpan span) {
    if (span == ScaleSpan::kAlongRow) {
        return ScaleSpan::kAlongColumn;
    }
    return span == ScaleSpan::kAlongColumn ? ScaleSpan::kAlongRow : span;
}

ByteMatrix transposed(ByteMatrix matrix) {
    std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
}

QuantizeTarget transposed(const QuantizeTarget& target) {
    return {transposed(target.codes), transposed(target.scales)};
}

// The same job, told of the source's transpose.
QuantizeJob transposed(const QuantizeJob& job) {
    QuantizeJob result = job;
    result.config.plain = transposed(job.config.transposed);
    result.config.transposed = transposed(job.config.plain);
    result.source = transposed(job.source);
    result.plain = transposed(job.transposed);
    result.transposed = transposed(job.plain);
    std::swap(result.rows, result.columns);
    return result;
}

// A job with no addresses yet.
QuantizeJob checked_form(const Argument& x, const QuantizeArguments& arguments) {
    const char* call = x.call();
    x.require_rank(x.tensor().rank == 3 ? 3 : 2, "[rows, columns], or [matrices, rows, columns]");
    x.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    if (!arguments.result && !arguments.transposed) {
        refuse(call, "there is no result to write. Pass data and scales, or the transposed pair, or both.");
    }
    const ScaleSpan span = checked_span(call, arguments.block);
    if (arguments.activation_clamp && !arguments.swiglu) {
        refuse(call, "activation_clamp is ", *arguments.activation_clamp,
               ", but there is no SwiGLU to clamp. Leave it out.");
    }
    const QuantizeJob job{.config = {.type = x.tensor().dtype,
                                     .plain = arguments.result ? span : ScaleSpan::kAbsent,
                                     .transposed = arguments.transposed ? transposed(span) : ScaleSpan::kAbsent,
                                     .block = static_cast<int>(std::ranges::max(arguments.block)),
                                     .swiglu = arguments.swiglu},
                          .matrices = static_cast<int>(x.groups()),
                          .rows = static_cast<int>(x.rows()),
                          .columns = static_cast<int>(x.columns() / (arguments.swiglu ? 2 : 1)),
                          .swiglu_limit = checked_clamp(call, arguments.activation_clamp),
                          .ue8m0 = arguments.ue8m0,
                          .packs_scales = arguments.result && holds_words(arguments.result->scales)};
    if (arguments.swiglu && x.columns() % 2 != 0) {
        refuse(call, "x has shape ", x.shape(), ", but must hold the gate's columns and as many of up. Pass both.");
    }
    if ((arguments.swiglu || job.packs_scales) && !job.config.stays_in_rows()) {
        refuse(call, "block is (", arguments.block[0], ", ", arguments.block[1], "), but ",
               arguments.swiglu ? "SwiGLU is" : "packed scales are",
               " for blocks of one row, with no transposed copy. Use (1, 128) or (1, 32).");
    }
    if (job.packs_scales && !job.ue8m0) {
        refuse(call, "scales has dtype int32, but only powers of two can be packed. Turn ue8m0 on.");
    }
    return job;
}

void require_shape(const Argument& output, const Argument& x, std::int64_t rows, std::int64_t columns) {
    output.require_rank(x.tensor().rank, x.tensor().rank == 2 ? "a matrix, as x is" : "a stack of matrices, as x is");
    output.require_device_of(x);
    const Shape needed = output.shape_for(x.groups(), rows, columns);
    if (!output.has_shape(needed)) {
        refuse(x.call(), output.name(), " has shape ", output.shape(), ", but x is ", x.shape(), ", which needs ",
               needed.list(), ". Pass an output of that shape.");
    }
}

void require_fits(const Result& result, const Argument& x, std::int64_t rows, std::int64_t columns,
                  const std::array<std::int64_t, 2>& block, bool packed) {
    require_shape(result.data, x, rows, columns);
    require_shape(result.scales, x, ceil_div(rows, block[0]),
                  ceil_div(columns, block[1] * (packed ? kScalesPerWord : 1)));
    result.data.require_dtype({DType::kE4M3}, "Pass an output of that type.");
    result.scales.require_dtype({packed ? DType::kInt32 : DType::kFP32}, "Pass an output of that type.");
}

void require_apart(const Argument& first, const Argument& second) {
    if (overlap(first.tensor(), second.tensor())) {
        refuse(first.call(), first.name(), " (at ", first.tensor().data, ") overlaps ", second.name(), " (at ",
               second.tensor().data, "). Give each output memory of its own.");
    }
}

QuantizeTarget checked_target(const Result& result, const Argument& x) {
    for (const Argument* output : {&result.data, &result.scales}) {
        output->require_addressable();
        output->require_distinct_elements();
        output->require_apart_from(x);
    }
    result.data.require_contiguous_rows();
    require_apart(result.data, result.scales);
    return {byte_matrix(result.data.matrix()), byte_matrix(result.scales.matrix())};
}

// Empty when x has no elements.
std::optional<QuantizeJob> checked_job(const Argument& x, const QuantizeArguments& arguments, int padded_rows) {
    QuantizeJob job = checked_form(x, arguments);
    job.groups.padded_rows = padded_rows;
    std::optional<Result> plain;
    std::optional<Result> transposed;
    if (arguments.result) {
        plain.emplace(
            Result{{x.call(), "data", arguments.result->data}, {x.call(), "scales", arguments.result->scales}});
        require_fits(*plain, x, job.rows, job.columns, arguments.block, job.packs_scales);
    }
    if (arguments.transposed) {
        transposed.emplace(Result{{x.call(), "transposed_data", arguments.transposed->data},
                                  {x.call(), "transposed_scales", arguments.transposed->scales}});
        require_fits(*transposed, x, job.columns, padded_rows > 0 ? padded_rows : job.rows, arguments.block, false);
    }
    if (job.matrices == 0 || job.rows == 0 || job.columns == 0) {
        return std::nullopt;
    }
    const i64 tiles = i64{job.tiles_down(job.config.tile_rows())} * job.tiles_across();
    if (tiles > kMaxExtent / 4 || tiles * job.matrices > kMaxExtent / 4) {  // turning a job may make its tiles smaller
        refuse(x.call(), "x has shape ", x.shape(), ", but a call takes at most ", kMaxExtent / 4, " tiles of ",
               job.config.tile_rows(), " x ", kQuantizeTile, ". Split it into smaller ones.");
    }
    x.require_addressable();
    job.source = byte_matrix(x.matrix());
    if (plain) {
        job.plain = checked_target(*plain, x);
    }
    if (transposed) {
        job.transposed = ops::transposed(checked_target(*transposed, x));
    }
    if (plain && transposed) {
        for (const Argument* output : {&plain->data, &plain->scales}) {
            require_apart(*output, transposed->data);
            require_apart(*output, transposed->scales);
        }
    }
    return job;
}

}  // namespace

float checked_clamp(const char* call, std::optional<double> activation_clamp) {
    constexpr float kNone = std::numeric_limits<float>::infinity();
    const double clamp = activation_clamp.value_or(kNone);
    if (!(clamp >= 0)) {
        refuse(call, "activation_clamp is ", clamp, ", but must be at least 0. Leave it out for no clamp.");
    }
    return clamp > std::numeric_limits<float>::max() ? kNone : static_cast<float>(clamp);
}

ByteMatrix byte_matrix(const Matrix& matrix) {
    const int bytes = bytes_of(matrix.dtype);
    return {.data = static_cast<u8*>(matrix.data),
            .group_stride = matrix.group_stride * bytes,
            .row_stride = matrix.row_stride * bytes,
            .column_stride = matrix.column_stride * bytes};
}

void run(const char* call, const QuantizeJob& job, Device device, const CallContext& context, bool pdl_trigger_early) {
    // Both backends read fastest along the source's rows.
    const int bytes = bytes_of(job.config.type);
    const bool turns = job.source.row_stride == bytes && job.source.column_stride > bytes && !job.config.swiglu &&
                       !job.packs_scales && job.groups.padded_rows == 0;
    if (device.kind == Device::Kind::kCpu) {
        cpu::quantize(turns ? transposed(job) : job);
    } else {
        engine::quantize(call, turns ? transposed(job) : job, device.ordinal, context.stream, pdl_trigger_early);
    }
}

void quantize(const char* call, const QuantizeArguments& arguments, const CallContext& context) {
    if (const auto job = checked_job({call, "x", arguments.x}, arguments, 0)) {
        run(call, *job, arguments.x.device, context);
    }
}

void quantize_groups(const char* call, const QuantizeArguments& arguments, const Tensor& ends,
                     const Tensor& padded_lengths, const CallContext& context) {
    const Argument x(call, "x", arguments.x);
    const Argument offs(call, "offs", ends);
    const Argument lengths(call, "padded_lengths", padded_lengths);
    x.require_rank(2, "[rows, columns]");
    offs.require_rank(1, "[G]", kMaxGroups);
    require_layout_fits(offs, "[G]", offs.columns(), x);
    require_layout_fits(lengths, "[G]", offs.columns(), offs);
    const std::int64_t padded_rows = arguments.transposed ? arguments.transposed->data.shape[1] : 0;
    if (!arguments.result || offs.columns() == 0 || padded_rows <= 0 || padded_rows % kQuantizeTile != 0 ||
        arguments.block != std::array<std::int64_t, 2>{1, kScaleBlock}) {
        refuse(call, "groups need both pairs in blocks of (1, 128), and room for whole blocks in the transposed one.");
    }
    std::optional<QuantizeJob> job = checked_job(x, arguments, clamp_to(padded_rows, kMaxExtent));
    if (!job) {
        return;
    }
    for (const Argument* layout : {&offs, &lengths}) {
        layout->require_addressable();
        layout->require_contiguous_rows();
    }
    lengths.require_apart_from(offs);
    job->groups.ends = static_cast<const int*>(ends.data);
    job->groups.padded_lengths = static_cast<int*>(padded_lengths.data);
    job->groups.count = static_cast<int>(offs.columns());
    run(call, *job, arguments.x.device, context);
}

}  // namespace gemmsmith::ops
