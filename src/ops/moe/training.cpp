#include "ops/moe/training.h"

#include <utility>

#include "core/view_of.h"
#include "dispatch/operations.h"
#include "dispatch/workspace.h"
#include "ops/moe/moe.h"

namespace gemmsmith::ops {
namespace {

// Checks that each tensor of a call has exactly the form that the others imply.
class Forms {
public:
    explicit Forms(const SortedSlots& sorted)
        : rows_(kMoeName, "rows", sorted.rows), ends_(kMoeName, "ends", sorted.ends) {
        rows_.require_rank(2, "[T, top-k]");
        ends_.require_rank(1, "[E]", kMaxExperts);
        checked_int(kMoeName, "the number of slots", slots(), 0);
        checked_int(kMoeName, "the number of slots with padding", tiles() * kQuantizeTile, 0);
    }

    [[nodiscard]] std::int64_t tokens() const { return rows_.rows(); }
    [[nodiscard]] std::int64_t top_k() const { return rows_.columns(); }
    [[nodiscard]] std::int64_t slots() const { return tokens() * top_k(); }
    [[nodiscard]] std::int64_t experts() const { return ends_.columns(); }
    [[nodiscard]] std::int64_t tiles() const { return std::min(slots(), slots() / kQuantizeTile + experts()); }

    [[nodiscard]] TypedView view(const char* name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                                 std::initializer_list<std::int64_t> shape) const {
        const Argument argument(kMoeName, name, tensor);
        argument.require(static_cast<int>(shape.size()), shape.size() == 1 ? "a vector" : "a matrix", dtypes, rows_);
        argument.require_shape({std::span(shape)}, rows_, "Pass one of that shape.");
        return view_of(Outputs().input(argument));
    }

    // A contiguous tensor of 32-bit elements.
    template <typename T>
    [[nodiscard]] T* array(const char* name, const Tensor& tensor, std::initializer_list<std::int64_t> shape) const {
        const TypedView matrix = view(name, tensor, {std::is_same_v<T, float> ? DType::kFP32 : DType::kInt32}, shape);
        if (matrix.data != nullptr && (matrix.column_stride != 4 || matrix.row_stride != 4 * std::rbegin(shape)[0])) {
            refuse(kMoeName, name, " has strides ", Argument(kMoeName, name, tensor).strides(),
                   ". Make it contiguous.");
        }
        return reinterpret_cast<T*>(matrix.data);
    }

    [[nodiscard]] SlotTiling tiling(const SortedSlots& sorted, std::int64_t columns) const {
        checked_int(kMoeName, "the number of tiles", tiles() * ceil_div(columns, kQuantizeTile), 0, kMaxExtent / 4);
        return {.tiles = array<Span>("tiles", sorted.tiles, {tiles(), 2}),
                .down = static_cast<int>(tiles()),
                .columns = static_cast<int>(columns)};
    }

    [[nodiscard]] SlotForms targets(const SlotPairs& pairs, std::int64_t columns) const {
        SlotForms forms{target(pairs.plain, slots(), columns),
                        target(pairs.transposed, columns, tiles() * kQuantizeTile)};
        for (MatrixView* matrix : {&forms.transposed.codes, &forms.transposed.scales}) {
            std::swap(matrix->row_stride, matrix->column_stride);
        }
        return forms;
    }

private:
    [[nodiscard]] QuantizeTarget target(const std::optional<QuantizedPair>& pair, std::int64_t rows,
                                        std::int64_t columns) const {
        if (!pair) {
            return {};
        }
        const TypedView codes = view("data", pair->data, {DType::kE4M3}, {rows, columns});
        if (codes.data != nullptr && !codes.has_vectors && rows > 1) {
            refuse(kMoeName, "data has strides ", Argument(kMoeName, "data", pair->data).strides(),
                   ". Start its rows at multiples of 16 bytes.");
        }
        return {codes, view("scales", pair->scales, {DType::kFP32}, {rows, ceil_div(columns, kScaleBlock)})};
    }

    Argument rows_;
    Argument ends_;
};

std::int64_t columns_of(const char* name, const Tensor& matrix) {
    const Argument argument(kMoeName, name, matrix);
    argument.require_rank(2, "a matrix");
    return argument.columns();
}

}  // namespace

void sort_slots(const Tensor& topk_idx, const Tensor& topk_weights, const std::optional<Tensor>& expert_map,
                const SortedSlots& sorted, const CallContext& context) {
    const Forms forms(sorted);
    const auto integers = {DType::kInt32, DType::kInt64};
    const auto of_slots = {forms.tokens(), forms.top_k()};
    const auto experts = static_cast<int>(forms.experts());
    SlotSorting step{.routing = {.indices = forms.view("topk_idx", topk_idx, integers, of_slots),
                                 .weights = forms.view("topk_weights", topk_weights, kFloatTypes, of_slots),
                                 .tokens = static_cast<int>(forms.tokens()),
                                 .top_k = static_cast<int>(forms.top_k()),
                                 .experts = experts,
                                 .numbers = experts,
                                 .ends = forms.array<int>("ends", sorted.ends, {experts}),
                                 .slot_rows = forms.array<int>("rows", sorted.rows, of_slots),
                                 .row_weights = forms.array<float>("weights", sorted.weights, {forms.slots()}),
                                 .row_tokens = forms.array<int>("tokens", sorted.tokens, {forms.slots()})},
                     .padded_lengths = forms.array<int>("padded_lengths", sorted.padded_lengths, {experts}),
                     .tiles = forms.array<Span>("tiles", sorted.tiles, {forms.tiles(), 2}),
                     .most_tiles = static_cast<int>(forms.tiles())};
    if (expert_map) {
        step.routing.expert_map = forms.view("expert_map", *expert_map, integers, {expert_map->shape[0]});
        step.routing.numbers = static_cast<int>(expert_map->shape[0]);
    }
    const std::int64_t bytes = std::int64_t{sizeof(int)} * step.chunks() * step.groups();
    dispatch::Workspace counts(kMoeName, "scratch", bytes, topk_idx.device, context);
    step.chunk_counts = reinterpret_cast<int*>(counts.data());
    dispatch::run_step(kMoeName, topk_idx.device, step, context);
}

void quantize_slots(const Tensor& source, bool of_tokens, const SortedSlots& sorted, const SlotPairs& pairs,
                    const CallContext& context) {
    const Forms forms(sorted);
    const std::int64_t columns = columns_of("source", source);
    SlotQuantization step{
        .tiling = forms.tiling(sorted, columns),
        .source = forms.view("source", source, {DType::kBF16}, {of_tokens ? forms.tokens() : forms.slots(), columns}),
        .target = forms.targets(pairs, columns)};
    if (of_tokens) {
        step.source_rows = forms.array<int>("tokens", sorted.tokens, {forms.slots()});
        step.slot_rows = forms.array<int>("rows", sorted.rows, {forms.tokens(), forms.top_k()});
        step.tokens = static_cast<int>(forms.tokens());
        step.top_k = static_cast<int>(forms.top_k());
    }
    if (forms.tiles() > 0 && columns > 0 && (pairs.plain || pairs.transposed)) {
        dispatch::run_step(kMoeName, source.device, step, context);
    }
}

void swiglu_backward(const SwigluBackwardArguments& arguments, const SortedSlots& sorted, const CallContext& context) {
    const Forms forms(sorted);
    const std::int64_t slots = forms.slots();
    const std::int64_t columns = columns_of("dh", arguments.dh);
    SwigluBackward step{.tiling = forms.tiling(sorted, columns),
                        .gate_up = forms.view("gate_up", arguments.gate_up, {DType::kBF16}, {slots, 2 * columns}),
                        .dh = forms.view("dh", arguments.dh, {DType::kBF16}, {slots, columns}),
                        .row_weights = forms.array<float>("weights", sorted.weights, {slots}),
                        .clamp = checked_clamp(kMoeName, arguments.activation_clamp),
                        .weighted_h = forms.targets({.transposed = arguments.weighted_h}, columns).transposed,
                        .gradient = forms.targets(arguments.gradient, 2 * columns)};
    if (arguments.weight_terms) {
        step.weight_terms =
            forms.view("weight_terms", *arguments.weight_terms, {DType::kFP32}, {slots, step.tiling.across()});
    }
    if (const auto& gradient = arguments.unquantized_gradient) {
        step.unquantized_gradient = forms.view("gradient", *gradient, {DType::kBF16}, {slots, 2 * columns});
        Argument(kMoeName, "gradient", *gradient).require_contiguous_rows();
    }
    if ((arguments.gradient.plain || arguments.gradient.transposed) &&
        (arguments.unquantized_gradient || columns % kQuantizeTile != 0)) {
        refuse(kMoeName, "dh has ", columns, " columns. Ask for the gradient in FP8 only with a multiple of ",
               kQuantizeTile, ", and then not in BF16 too.");
    }
    if (forms.tiles() > 0 && columns > 0) {
        dispatch::run_step(kMoeName, arguments.dh.device, step, context);
    }
}

}  // namespace gemmsmith::ops
