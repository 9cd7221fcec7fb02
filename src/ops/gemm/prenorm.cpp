#include "ops/gemm/prenorm.h"

#include "backends/cpu/prenorm.h"
#include "backends/generic/prenorm.h"
#include "kernels/common/arithmetic.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/overlap.h"

namespace gemmsmith::ops {
namespace {

void require_shapes(const GemmTensors& tensors, const Argument& squares, std::optional<std::int64_t> splits) {
    const auto& [a, b, d] = tensors;
    if (splits && (*splits < 1 || *splits > kMaxExtent)) {
        refuse(kPrenormName, "num_splits is ", *splits, ", but must be from 1 to ", kMaxExtent,
               ". Leave it out for outputs without slices.");
    }
    a.require_rank(2, "[M, K]");
    b.require_rank(2, "[N, K]");
    d.require_rank(splits ? 3 : 2, splits ? "[num_splits, M, N]" : "[M, N], unless num_splits is given");
    squares.require_rank(splits ? 2 : 1, splits ? "[num_splits, M]" : "[M], unless num_splits is given");
    if (splits && d.groups() != *splits) {
        refuse(kPrenormName, "d has shape ", d.shape(), ", but num_splits is ", *splits,
               ". Pass an output with one slice for each split.");
    }
    require_product(tensors);
    if (squares.rows() != d.groups() || squares.columns() != a.rows()) {
        const Shape needed{.sizes = d.shape_for(d.groups(), d.rows(), d.columns()).sizes, .rank = splits ? 2 : 1};
        refuse(kPrenormName, "sqr_sum has shape ", squares.shape(), ", but d is ", d.shape(), ", which needs ",
               needed.list(), ". Pass an output of that shape.");
    }
}

void require_countable_tiles(const Argument& d) {
    const std::int64_t tiles = ceil_div(d.rows(), 16) * larger<std::int64_t>(1, ceil_div(d.columns(), 8));
    if (tiles > kMaxExtent || tiles * d.groups() > kMaxExtent) {
        refuse(kPrenormName, "d has shape ", d.shape(), ", but the largest output has ", kMaxExtent,
               " tiles of 16 x 8. Split the call into smaller ones.");
    }
}

Matrix checked_target(const Argument& output) {
    output.require_addressable();
    output.require_distinct_elements();
    return output.matrix();
}

PrenormProblem checked_problem(const GemmTensors& tensors, const Argument& squares) {
    const auto& [a, b, d] = tensors;
    PrenormProblem problem{.call = kPrenormName,
                           .device = a.tensor().device,
                           .m = static_cast<int>(a.rows()),
                           .n = static_cast<int>(b.rows()),
                           .k = static_cast<int>(a.columns()),
                           .splits = static_cast<int>(d.groups()),
                           .squares = checked_target(squares)};
    if (problem.k > 0) {
        problem.a = checked_input(a, squares);
    }
    if (problem.n == 0) {
        return problem;
    }
    d.require_contiguous_rows();
    problem.d = checked_target(d);
    if (overlap(d.tensor(), squares.tensor())) {
        refuse(kPrenormName, "d (at ", problem.d.data, ") overlaps sqr_sum (at ", problem.squares.data,
               "). Give each output memory of its own.");
    }
    if (problem.k > 0) {
        problem.b = checked_input(b, squares);
        d.require_apart_from(a);
        d.require_apart_from(b);
    }
    return problem;
}

}  // namespace

void tf32_hc_prenorm_gemm(const PrenormArguments& arguments, const CallContext& context) {
    const GemmTensors tensors{.a = {kPrenormName, "a", arguments.a},
                              .b = {kPrenormName, "b", arguments.b},
                              .d = {kPrenormName, "d", arguments.d}};
    const Argument squares(kPrenormName, "sqr_sum", arguments.sqr_sum);
    require_shapes(tensors, squares, arguments.num_splits);
    require_countable_tiles(tensors.d);
    tensors.a.require_dtype({DType::kBF16});
    for (const Argument* other : {&tensors.b, &tensors.d, &squares}) {
        other->require_dtype({DType::kFP32});
        other->require_device_of(tensors.a);
    }
    if (tensors.a.rows() == 0) {
        return;
    }
    const PrenormProblem problem = checked_problem(tensors, squares);
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run_prenorm(problem);
    } else {
        engine::run_prenorm(problem, context);
    }
}

}  // namespace gemmsmith::ops
