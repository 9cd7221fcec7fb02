#include "ops/gemm/prenorm.h"

#include "dispatch/operations.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

void require_shapes(const GemmTensors& tensors, const Argument& squares, std::optional<std::int64_t> splits) {
    const auto& [a, b, d, scaled] = tensors;
    if (splits) {
        checked_int(kPrenormName, "num_splits", *splits, 1, kMaxExtent, " Leave it out for outputs without slices.");
    }
    a.require_rank(2, "[M, K]");
    b.require_rank(2, "[N, K]");
    d.require_rank(splits ? 3 : 2, splits ? "[num_splits, M, N]" : "[M, N], unless num_splits is given");
    squares.require_rank(splits ? 2 : 1, splits ? "[num_splits, M]" : "[M], unless num_splits is given");
    if (splits && d.groups() != *splits) {
        refuse(kPrenormName, "d has shape ", d.shape(), ", but num_splits is ", *splits,
               ". Pass an output with one slice for each split.");
    }
    require_matching_sizes(tensors);
    squares.require_shape({d.shape().values.first(d.rank() - 1)}, d);
}

void require_countable_tiles(const Argument& d) {
    const std::int64_t tiles = ceil_div(d.rows(), 16) * larger<std::int64_t>(1, ceil_div(d.columns(), 8));
    if (tiles > kMaxExtent || tiles * d.groups() > kMaxExtent) {
        refuse(kPrenormName, "d has shape ", d.shape(), ", but the largest output has ", kMaxExtent,
               " tiles of 16 x 8. Split the call into smaller ones.");
    }
}

}  // namespace

void tf32_hc_prenorm_gemm(const PrenormArguments& arguments, const CallContext& context) {
    const Argument a(kPrenormName, "a", arguments.a);
    const Argument b(kPrenormName, "b", arguments.b);
    const Argument d(kPrenormName, "d", arguments.d);
    const Argument squares(kPrenormName, "sqr_sum", arguments.sqr_sum);
    require_shapes({a, b, d}, squares, arguments.num_splits);
    require_countable_tiles(d);
    a.require_dtype({DType::kBF16});
    for (const Argument* other : {&b, &d, &squares}) {
        other->require_dtype({DType::kFP32});
        other->require_device_of(a);
    }
    if (a.rows() == 0) {
        return;
    }
    d.require_contiguous_rows();
    PrenormProblem problem{.call = kPrenormName,
                           .device = a.tensor().device,
                           .m = static_cast<int>(a.rows()),
                           .n = static_cast<int>(b.rows()),
                           .k = static_cast<int>(a.columns()),
                           .splits = static_cast<int>(d.groups())};
    Outputs outputs;
    problem.d = outputs.add(d);
    problem.squares = outputs.add(squares);
    problem.a = outputs.input(a);
    problem.b = outputs.input(b);
    dispatch::run(problem, context);
}

}  // namespace gemmsmith::ops
