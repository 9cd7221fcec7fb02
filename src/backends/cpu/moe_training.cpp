// The steps around the GEMMs of an MoE layer in training, tile by tile as on the GPU.
#include <algorithm>
#include <cstring>
#include <vector>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/matrix_io.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/threads.h"

namespace gemmsmith::cpu {
namespace {

constexpr int kTileElements = kQuantizeTile * kQuantizeTile;

i64 integer_at(const TypedView& matrix, int row, int column) {
    const u8* from = matrix.at(row, column);
    return matrix.type == DType::kInt64 ? *reinterpret_cast<const i64*>(from) : *reinterpret_cast<const int*>(from);
}

// The slot's expert, or the number of experts if it names none.
int group_of(const Routing& routing, int slot) {
    i64 number = integer_at(routing.indices, slot / routing.top_k, slot % routing.top_k);
    if (!routing.is_known(number)) {
        return routing.experts;
    }
    if (routing.expert_map.data != nullptr) {
        number = integer_at(routing.expert_map, 0, static_cast<int>(number));
    }
    return routing.is_local(number) ? static_cast<int>(number) : routing.experts;
}

void store_float(u8* to, float value) {
    std::memcpy(to, &value, sizeof(value));
}

// Its values have a pitch of kQuantizeTile, and are zeros below its rows.
struct Tile {
    int down;
    int across;
    Span rows;
    int columns;

    [[nodiscard]] int first_column() const { return across * kQuantizeTile; }

    void load_row(const TypedView& source, int source_row, int offset, float* values) const {
        load(matrix_of(source), {source_row, i64{offset} + first_column(), 1, columns}, values, kQuantizeTile, 1);
    }

    void write(const float* values, const SlotForms& forms) const {
        const auto& [plain, transposed] = forms;
        for (int i = 0; plain.codes.data != nullptr && i < rows.length; ++i) {
            u8* to = plain.codes.at(rows.first + i, first_column());
            store_float(plain.scales.at(rows.first + i, across),
                        quantize_block(values + i64{i} * kQuantizeTile, 1, columns, to, plain.codes, false));
        }
        for (int j = 0; transposed.codes.data != nullptr && j < columns; ++j) {
            u8* to = transposed.codes.at(i64{down} * kQuantizeTile, first_column() + j);
            store_float(transposed.scales.at(down, first_column() + j),
                        quantize_block(values + j, kQuantizeTile, 1, to, transposed.codes, false));
        }
    }
};

// Calls visit(tile, values) for the tiles that have rows, with zeros for so many matrices.
void visit_tiles(const SlotTiling& tiling, int matrices, const auto& visit) {
    const i64 tiles = i64{tiling.down} * tiling.across();
    const i64 room = i64{matrices} * kTileElements;
    const int threads = threads_for(2 * kDecodeCost * static_cast<double>(tiles * room));  // decode and encode
    std::vector<float> buffers(room * threads);
    parallel_for(tiles, threads, [&](int worker, i64 task) {
        const auto down = static_cast<int>(task / tiling.across());
        const auto across = static_cast<int>(task % tiling.across());
        if (const Span rows = tiling.tiles[down]; rows.length > 0) {
            float* values = &buffers[room * worker];
            std::fill_n(values, room, 0);
            visit(Tile{down, across, rows, std::min(tiling.columns - across * kQuantizeTile, kQuantizeTile)}, values);
        }
    });
}

// Turns a row of gate, up and dh into that of the two gradients and of the weighted h. Returns the sum of dh * h.
float differentiate(float* gate, float* up, float* dh, int columns, float weight, float clamp) {
    const auto rounded = [](float value) { return from_bf16(to_bf16(value)); };
    float sum = 0;
    for (int j = 0; j < columns; ++j) {
        const SwigluTerms terms = swiglu_terms<true>(gate[j], up[j], dh[j] * weight, clamp);
        sum += dh[j] * terms.h;
        gate[j] = rounded(terms.gate_gradient);
        up[j] = rounded(terms.up_gradient);
        dh[j] = rounded(terms.h * weight);
    }
    return sum;
}

}  // namespace

void run(const SlotSorting& step) {
    const Routing& routing = step.routing;
    std::vector<int> next_rows(step.groups());
    for (int slot = 0; slot < routing.slots(); ++slot) {
        ++next_rows[group_of(routing, slot)];
    }
    int start = 0;
    int tiles = 0;
    for (int expert = 0; expert < routing.experts; ++expert) {
        const Span rows{start, next_rows[expert]};
        step.record_expert(expert, rows, tiles);
        next_rows[expert] = start;
        start += rows.length;
        tiles += ceil_div(rows.length, kQuantizeTile);
    }
    next_rows.back() = start;
    std::fill(step.tiles + tiles, step.tiles + step.most_tiles, Span{});

    for (int slot = 0; slot < routing.slots(); ++slot) {
        const int group = group_of(routing, slot);
        const int row = next_rows[group]++;
        const int token = slot / routing.top_k;
        routing.slot_rows[slot] = group < routing.experts ? row : -1;
        routing.row_tokens[row] = token;
        load(matrix_of(routing.weights), {token, slot % routing.top_k, 1, 1}, &routing.row_weights[row], 1, 1);
    }
}

void run(const SlotQuantization& step) {
    visit_tiles(step.tiling, 1, [&](const Tile& tile, float* values) {
        for (int i = 0; i < tile.rows.length; ++i) {
            const int row = tile.rows.first + i;
            const int source_row = step.source_rows == nullptr ? row : step.source_rows[row];
            tile.load_row(step.source, source_row, 0, values + i64{i} * kQuantizeTile);
        }
        tile.write(values, step.target);
    });
}

void run(const SwigluBackward& step) {
    const int columns = step.tiling.columns;
    visit_tiles(step.tiling, 3, [&](const Tile& tile, float* gates) {
        float* ups = gates + kTileElements;
        float* hs = ups + kTileElements;
        for (int i = 0; i < tile.rows.length; ++i) {
            const int row = tile.rows.first + i;
            const int at = i * kQuantizeTile;
            tile.load_row(step.gate_up, row, 0, gates + at);
            tile.load_row(step.gate_up, row, columns, ups + at);
            tile.load_row(step.dh, row, 0, hs + at);
            const float sum =
                differentiate(gates + at, ups + at, hs + at, tile.columns, step.row_weights[row], step.clamp);
            if (step.weight_terms.data != nullptr) {
                store_float(step.weight_terms.at(row, tile.across), sum);
            }
            if (step.unquantized_gradient.data != nullptr) {
                const Matrix target = matrix_of(step.unquantized_gradient);
                store_row(gates + at, tile.columns, target, row, tile.first_column());
                store_row(ups + at, tile.columns, target, row, i64{columns} + tile.first_column());
            }
        }
        tile.write(hs, {.transposed = step.weighted_h});
        tile.write(gates, step.gradient);
        Tile{tile.down, tile.across + step.tiling.across(), tile.rows, tile.columns}.write(ups, step.gradient);
    });
}

}  // namespace gemmsmith::cpu
