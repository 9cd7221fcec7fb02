#include "ops/args/dense_layer.h"

#include <algorithm>

#include "ops/args/packed_block.h"
#include "ops/args/weight_format.h"

namespace gemmsmith::ops {

Tensor as_matrix(const Argument& argument) {
    const Tensor& tensor = argument.tensor();
    if (tensor.rank == 0) {
        refuse(argument.call(), argument.name(), " has shape [], but must be [..., features]. Give it a dimension.");
    }
    argument.require_rank(std::clamp(tensor.rank, 1, Tensor::kMaxRank), "[..., features]");
    const int last = tensor.rank - 1;
    const auto leading = argument.shape().values.first(last);
    const bool has_rows = std::ranges::find(leading, 0) == leading.end();
    const bool has_elements = has_rows && tensor.shape[last] > 0;
    if (has_elements) {
        argument.require_addressable();
    }
    Tensor matrix{.data = tensor.data,
                  .dtype = tensor.dtype,
                  .device = tensor.device,
                  .rank = 2,
                  .shape = {has_rows ? 1 : 0, tensor.shape[last]},
                  .strides = {0, tensor.strides[last]}};
    for (int axis = last - 1; axis >= 0 && has_rows; --axis) {
        if (matrix.shape[0] == 1) {
            matrix.strides[0] = tensor.strides[axis];
        } else if (has_elements && tensor.shape[axis] > 1 &&
                   tensor.strides[axis] != matrix.shape[0] * matrix.strides[0]) {
            refuse(argument.call(), argument.name(), " has shape ", argument.shape(), " and strides ",
                   argument.strides(), ", so its rows are not evenly spaced. Pass a contiguous copy.");
        }
        matrix.shape[0] *= tensor.shape[axis];
        if (matrix.shape[0] > kMaxExtent) {
            refuse(argument.call(), argument.name(), " has shape ", argument.shape(), ", but a call takes at most ",
                   kMaxExtent, " rows. Split it into smaller ones.");
        }
    }
    return matrix;
}

void require_quantised_matrix(const Argument& weight, const Argument& x) {
    weight.require(2, "[N, K]", types_of_weight(weight, kQuantizedTypes), x,
                   "Quantise it with gemmsmith.quantize(weight, (128, 128)).");
}

Argument checked_weight(const Argument& given, const Argument& x) {
    require_quantised_matrix(given, x);
    const bool fp4 = holds_fp4(given);
    if (const std::int64_t features = x.shape().values.back();
        given.columns() * values_per_element(given) != features) {
        refuse(x.call(), "x is ", x.shape(), " and ", given.name(), " is ", given.shape(),
               ", but they must be [..., K] and ", fp4 ? "[N, K / 2]. " : "[N, K]. ",
               !fp4 && given.rows() == features
                   ? concat(given.name(), " looks transposed: pass ", given.name(), ".t() and scales.t().")
                   : advice_on_columns(given, features, "Pass operands with the same K."));
    }
    return paired_along_k(given);
}

void require_out_fits(const Argument& out, const Argument& x, const Argument& weight) {
    std::array needed = x.tensor().shape;
    needed[x.rank() - 1] = weight.rows();
    if (const List shape{std::span(needed).first(x.rank())}; !out.has_shape(shape)) {
        refuse(x.call(), "out has shape ", out.shape(), ", but x is ", x.shape(), " and ", weight.name(), " is ",
               weight.shape(), ", which needs ", shape, ". Pass an output of that shape.");
    }
    out.require_dtype(kFloatTypes);
    out.require_device_of(x);
}

void require_weight_shows_block(const Argument& weight, const std::optional<Tensor>& scales, const Operand& operand,
                                const CallContext& context) {
    require_words_show_block(weight, scales, operand.format.block_k,
                             "Pass them as float32 or as plain bytes, whose shape says which.", context);
}

Matrix checked_residual(const std::optional<Tensor>& given, const Argument& out, const Argument& out_rows) {
    if (!given) {
        return {};
    }
    const Argument residual(out.call(), "residual", *given);
    if (!residual.has_shape(out.shape()) || residual.dtype() != out.dtype()) {
        refuse(out.call(), "residual is ", residual.dtype(), " ", residual.shape(), ", but the result is ", out.dtype(),
               " ", out.shape(), ". Pass a residual of that dtype and shape.");
    }
    residual.require_device_of(out);
    if (!out.has_elements()) {
        return {};
    }
    const Tensor rows = as_matrix(residual);
    const Argument addend(out.call(), "residual", rows);
    addend.require_contiguous_rows();
    const Matrix matrix = addend.matrix();
    const bool is_out = matrix.data == out.tensor().data && matrix.row_stride == out_rows.matrix().row_stride;
    return is_out ? matrix : Outputs(out_rows).input(addend);
}

}  // namespace gemmsmith::ops
