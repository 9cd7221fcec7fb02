#include "ops/einsum/axes.h"

#include <algorithm>
#include <utility>

#include "ops/args/argument.h"

namespace gemmsmith::ops {
namespace {

// The axes longer than 1, by the tensors that have them.
struct Classes {
    Axes batch;   // a, b and d
    Axes of_a;    // a and d
    Axes of_b;    // b and d
    Axes summed;  // a and b
};

std::int64_t stride_of(const std::optional<Tensor>& tensor, int dimension) {
    return tensor && dimension >= 0 ? tensor->strides[dimension] : 0;
}

// Whether one step along `outer` is the step after the last along `inner`, in every tensor.
bool continues(const Axis& outer, const Axis& inner) {
    const auto fits = [&](std::int64_t Axis::*stride) { return outer.*stride == inner.*stride * inner.size; };
    constexpr std::array kStrides = {&Axis::a, &Axis::a_scales, &Axis::b, &Axis::b_scales, &Axis::c, &Axis::d};
    return std::ranges::all_of(kStrides, fits) && outer.size * inner.size <= kMaxExtent;
}

void add_merging(Axes& axes, const Axis& axis) {
    for (const Axis& other : axes) {
        const bool is_outer = continues(axis, other);
        if (is_outer || continues(other, axis)) {
            Axis merged = is_outer ? other : axis;
            merged.size = axis.size * other.size;
            axes.take(&other);
            add_merging(axes, merged);  // it may now join a third
            return;
        }
    }
    axes.add(axis);
}

// As in "bmk,bnk->mn": two summed indices with the rows of a between them. This is a sum of GEMMs whatever the sizes
// and strides, so that the expression always runs the same kind of kernel.
bool sums_gemms(const Expression& expression) {
    const Term& a = expression.a;
    return a.rank == 3 && expression.d.has(a.letters[1]) && !expression.b.has(a.letters[1]) &&
           !expression.d.has(a.letters[0]) && !expression.d.has(a.letters[2]);
}

bool has_batch_index(const Expression& expression) {
    return std::ranges::any_of(expression.d.text(),
                               [&](char letter) { return expression.a.has(letter) && expression.b.has(letter); });
}

Axis axis_of(char letter, const Expression& expression, const GemmArguments& arguments, const EinsumFacts& facts) {
    const int in_a = expression.a.dimension_of(letter);
    const int in_b = expression.b.dimension_of(letter);
    const int in_d = expression.d.dimension_of(letter);
    Axis axis{.size = in_a >= 0 ? arguments.a.shape[in_a] : arguments.b.shape[in_b],
              .c = stride_of(arguments.c, in_d),
              .d = stride_of(arguments.d, in_d)};
    if (facts.multiplies) {
        axis.a = stride_of(arguments.a, in_a);
        axis.a_scales = stride_of(arguments.a_scales, in_a);
        axis.b = stride_of(arguments.b, in_b);
        axis.b_scales = stride_of(arguments.b_scales, in_b);
    }
    return axis;
}

Classes classify(const Expression& expression, const GemmArguments& arguments, const EinsumFacts& facts) {
    Classes classes;
    for (const char letter : expression.d.text()) {
        if (const Axis axis = axis_of(letter, expression, arguments, facts); axis.size > 1) {
            Axes& of_one = expression.a.has(letter) ? classes.of_a : classes.of_b;
            add_merging(expression.a.has(letter) && expression.b.has(letter) ? classes.batch : of_one, axis);
        }
    }
    if (!facts.multiplies) {
        classes.summed.add({.size = 0});
        return classes;
    }
    for (const char letter : expression.a.text()) {
        if (expression.d.has(letter)) {
            continue;
        }
        if (const Axis axis = axis_of(letter, expression, arguments, facts); axis.size > 1) {
            add_merging(classes.summed, axis);
        }
    }
    return classes;
}

const Axis* find_contiguous_in_d(const Axes& axes) {
    return std::ranges::find(axes, 1, &Axis::d);
}

// Takes an axis that is contiguous in an operand, which then needs no repack, or else the longest.
Axis take_best(Axes& axes) {
    const auto merit = [](const Axis& axis) { return std::pair(axis.a == 1 || axis.b == 1, axis.size); };
    return axes.take(std::ranges::max_element(axes, {}, merit));
}

// The GEMM's columns must be contiguous in d, unless there is only one.
bool must_swap(const char* call, const Expression& expression, const Argument& d, const Classes& classes,
               bool blocks_b) {
    if (find_contiguous_in_d(classes.of_b) != classes.of_b.end()) {
        return false;
    }
    const bool a_is_contiguous = find_contiguous_in_d(classes.of_a) != classes.of_a.end();
    if (a_is_contiguous && !blocks_b) {
        return true;
    }
    if (classes.of_b.count() == 0) {
        return false;
    }
    if (classes.of_a.count() == 0 && !blocks_b) {
        return true;
    }
    refuse(call, "d has strides ", d.strides(), ", but for ", expression, " its stride must be 1 along an index that ",
           blocks_b ? "a lacks, since b has 128x128 blocks" : "only one operand has",
           ". Pass a d that is laid out so, and permute it afterwards.");
}

void require_summable(const char* call, const Expression& expression, const GemmArguments& arguments,
                      const EinsumAxes& axes, int axes_left) {
    const Argument a(call, "a", arguments.a);
    const Argument b(call, "b", arguments.b);
    if (axes_left > 0) {
        refuse(call, "a has strides ", a.strides(), " and b has ", b.strides(), ", so the summed indices of ",
               expression, " cannot be read as two. Pass contiguous operands that have them in the same order.");
    }
    constexpr int kGroupKAlignment = 64;  // each summed group's K is padded to this
    if (axes.groups.size > kMaxGroups || axes.groups.size * round_up(axes.k.size, kGroupKAlignment) > kMaxExtent) {
        refuse(call, "a has shape ", a.shape(), ", so ", expression, " adds up ", axes.groups.size,
               " products with a K of ", axes.k.size, ", but the limits are ", kMaxGroups, " products and a K of ",
               kMaxExtent, " in all. Split the call, and accumulate with c=d.");
    }
}

}  // namespace

Axis Axes::take(const Axis* axis) {
    if (axis == end()) {
        return {};
    }
    const Axis taken = *axis;
    axes_[axis - begin()] = axes_[--count_];
    return taken;
}

EinsumAxes arrange_axes(const char* call, const Expression& expression, const GemmArguments& arguments,
                        const EinsumFacts& facts) {
    Classes classes = classify(expression, arguments, facts);
    const Argument d(call, "d", arguments.d);
    EinsumAxes axes{.swapped = must_swap(call, expression, d, classes, facts.blocks_b), .loops = classes.batch};
    Axes& rows = axes.swapped ? classes.of_b : classes.of_a;
    Axes& columns = axes.swapped ? classes.of_a : classes.of_b;
    axes.rows = take_best(rows);
    axes.columns = columns.take(find_contiguous_in_d(columns));
    axes.k = take_best(classes.summed);
    if (arguments.c && axes.columns.size > 1 && axes.columns.c != 1) {
        refuse(call, "c has strides ", Argument(call, "c", *arguments.c).strides(), " and d has ", d.strides(),
               ", but both must have stride 1 along the same index. Pass a c that is laid out like d.");
    }

    // An axis of one operand that is left over is a batch too, in which the other operand repeats.
    for (const Axes* leftovers : {&rows, &columns}) {
        for (const Axis& axis : *leftovers) {
            axes.loops.add(axis);
        }
    }
    if (classes.summed.count() > 0 || (facts.multiplies && sums_gemms(expression))) {
        axes.kind = Grouping::kSummed;
        axes.groups = take_best(classes.summed);
        require_summable(call, expression, arguments, axes, classes.summed.count());
    } else if (axes.loops.count() > 0 || has_batch_index(expression)) {
        axes.kind = Grouping::kBatch;
        axes.groups = axes.loops.take(std::ranges::max_element(axes.loops, {}, &Axis::size));
    }
    return axes;
}

}  // namespace gemmsmith::ops
