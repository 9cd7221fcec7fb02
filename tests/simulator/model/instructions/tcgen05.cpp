// Blackwell's tensor memory and its MMAs. As with wgmma, results are computed at once, and what an instruction touches
// counts as in use until its wait, or until the mbarrier of its commit has been waited for.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "matrices.h"

namespace simulator {
namespace {

constexpr u32 kQuarterRows = 32;

TensorMemory& tensor_memory_of(Cta& cta) {
    if (cta.running_warps == 0) {
        fault("missing wait: the tensor memory belongs to CTA ", cta.number, ", which has exited");
    }
    if (!cta.tensor_memory) {
        cta.tensor_memory = std::make_unique<TensorMemory>();
    }
    return *cta.tensor_memory;
}

// An address has the row in its upper half, and the column in its lower.
Span locate_cells(Cta& cta, u32 address, u32 row, u32 column, u32 count) {
    TensorMemory& memory = tensor_memory_of(cta);
    row += address >> 16;
    column += address & 0xffff;
    const auto holds = [&](const auto& run) { return run.first <= column && column + count <= run.first + run.second; };
    if (row >= TensorMemory::kRows || std::ranges::none_of(memory.allocations, holds)) {
        fault("out of bounds: CTA ", cta.number, " has not allocated ", count, " columns from ", column, " in lane ",
              row, " of tensor memory");
    }
    const u64 index = row * TensorMemory::kColumns + column;
    return {reinterpret_cast<u8*>(&memory.cells[index]), u64{4} * count,
            cta.cluster.grid.launch.checks_races ? &memory.history : nullptr, 4 * index};
}

// The CTAs that an instruction acts on: this one, or its pair, whose first must be the one that issues it.
std::vector<Cta*> ctas_of(Warp& warp, int group) {
    std::deque<Cta>& ctas = warp.cta.cluster.ctas;
    if (group == 1) {
        return {&warp.cta};
    }
    if (warp.cta.rank % 2 != 0 || warp.cta.rank + 1 >= ctas.size()) {
        fault("invalid operand: cta_group::2 is modelled only for the first CTA of a pair");
    }
    return {&warp.cta, &ctas[warp.cta.rank + 1]};
}

// Columns are dealt from the top, so that a kernel cannot count on getting 0.
Action allocate(Decoder& decoder) {
    return [space = decoder.take_space(), &slot = decoder[0], columns = decoder[1].value](Warp& warp) {
        TensorMemory& memory = tensor_memory_of(warp.cta);
        const u32 count = warp.uniform(columns);
        if (count < 32 || !std::has_single_bit(count) || count > memory.largest_request) {
            fault("invalid operand: ", count, " columns is not a power of two from 32 to ", memory.largest_request);
        }
        const u32 end = memory.allocations.empty() ? TensorMemory::kColumns : memory.allocations.begin()->first;
        if (count > end) {
            warp.block();
            return;
        }
        const u32 first = end - count;
        memory.allocations[first] = memory.largest_request = count;
        const Span span = locate(warp, 0, space, warp.address(slot, 0), 4, 4);
        span.record(warp, warp.access(true));
        std::memcpy(span.data, &first, 4);
    };
}

Action deallocate(const Decoder& decoder) {
    return [address = decoder[0].value, columns = decoder[1].value](Warp& warp) {
        for (u32 row = 0; row < TensorMemory::kRows; ++row) {
            locate_cells(warp.cta, warp.uniform(address), row, 0, warp.uniform(columns))
                .record(warp, warp.access(true));
        }
        std::map<u32, u32>& allocations = tensor_memory_of(warp.cta).allocations;
        const auto found = allocations.find(warp.uniform(address));
        if (found == allocations.end() || found->second != warp.uniform(columns)) {
            fault("invalid operand: that is not a whole allocation");
        }
        allocations.erase(found);
        warp.cta.wake();
    };
}

// `ld` and `st`, between registers and the quarter of the rows that belongs to the warp. A load's registers may be
// used with no wait, as Triton does, but its cells count as in use until one.
Action move_registers(Decoder& decoder, bool stores) {
    const int shape = decoder.take_one_of({"32x32b", "16x256b", "16x32bx2"});
    require_known(shape >= 0 && decoder.take_number_after("x", 0) > 0);
    return [=, &names = decoder[stores ? decoder.size() - 1 : 0].items, &address = decoder[stores ? 0 : 1],
            split = shape == 2 ? decoder[stores ? 1 : 2].value : kZero](Warp& warp) {
        const u32 base = warp.uniform(address.value) + address.offset;
        const Access access = warp.unfinished_access(stores, false);
        for (u32 i = 0; i < names.size(); ++i) {
            for (u32 lane = 0; lane < kLanes; ++lane) {
                const std::array<std::array<u32, 2>, 3> places = {
                    {{lane, i},
                     {lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2},
                     {lane % 16, i + lane / 16 * static_cast<u32>(warp[split][0])}}};
                const auto [row, column] = places[shape];
                if (((base >> 16) + row) / kQuarterRows != static_cast<u32>(warp.index % 4)) {
                    fault("out of bounds: this warp cannot reach lane ", (base >> 16) + row, " of tensor memory");
                }
                const Span cell = locate_cells(warp.cta, base, row, column, 1);
                cell.record(warp, access);
                warp.tensor_memory_accesses[stores ? 1 : 0].emplace_back(cell, access);
                std::memcpy(stores ? static_cast<void*>(cell.data) : &warp.registers[names[i]][lane],
                            stores ? static_cast<const void*>(&warp[names[i]][lane]) : cell.data, 4);
            }
        }
    };
}

Action wait_for(bool stores) {
    return [stores](Warp& warp) {
        for (const auto& [cell, access] : std::exchange(warp.tensor_memory_accesses[stores ? 1 : 0], {})) {
            cell.finish(access, warp.time());
        }
    };
}

Descriptor descriptor_of(u64 bits) {
    constexpr std::array<u32, 4> kSwizzles = {16, 128, 64, 32};
    if (bit_field(bits, 46, 3) != 1) {
        fault("invalid operand: bits 46 to 48 of a shared-memory descriptor must hold 1");
    }
    require_known(bit_field(bits, 61, 1) == 0);
    return {bits, kSwizzles.at(bits >> 62)};
}

// 32 rows of 16 bytes, to each quarter of the rows.
Action copy_scales(Decoder& decoder, int group) {
    require_known(decoder.take("32x128b") && decoder.take("warpx4"));
    return [group, &address = decoder[0], from = decoder[1].value](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            const Descriptor descriptor = descriptor_of(warp[from][lane]);
            for (Cta* cta : ctas_of(warp, group)) {
                for (u32 row = 0; row < TensorMemory::kRows; ++row) {
                    const Span source =
                        locate_shared(*cta, descriptor.chunk(static_cast<int>(row % kQuarterRows), 0), 16);
                    const Span target = locate_cells(*cta, warp.address(address, lane), row, 0, 4);
                    source.record(warp, warp.tensor_access(false, true));
                    target.record(warp, warp.tensor_access(true, false));
                    std::memcpy(target.data, source.data, 16);
                }
            }
        }
    };
}

enum MmaKind { kKindF16, kKindTf32, kKindF8F6F4, kKindMxF8F6F4, kKindMxF4, kKindNvF4 };

// The instruction descriptor.
struct Shape {
    Shape(u32 descriptor, int mma_kind, int group)
        : bits(descriptor),
          kind(mma_kind),
          rows(static_cast<int>(16 * bit_field(bits, 24, 5)) / group),
          columns(static_cast<int>(8 * bit_field(bits, 17, 6))) {
        const bool is_scaled = kind >= kKindMxF8F6F4;
        // Sparsity, negation, the longer K, and an accumulator in FP16.
        require_known((bits & 0x8000604f) == 0 && (is_scaled || bit_field(bits, 4, 2) == 1));
        if ((rows != 128 && (rows != 64 || is_scaled)) || columns == 0 || columns > 256 || columns % (8 * group) != 0) {
            fault("invalid operand: no such MMA has an M of ", rows * group, " and an N of ", columns);
        }
    }

    // Operand 0 is a, and 1 is b.
    [[nodiscard]] SharedOperand operand(int which, u64 descriptor) const {
        constexpr std::array<const char*, 8> kNarrow = {"e4m3", "e5m2", "", "", "", "e2m1", "", ""};
        constexpr std::array<std::array<const char*, 8>, 6> kTypes = {{{"f16", "bf16", "", "", "", "", "", ""},
                                                                       {"", "", "tf32", "", "", "", "", ""},
                                                                       kNarrow,
                                                                       kNarrow,
                                                                       {"", "e2m1", "", "", "", "", "", ""},
                                                                       {"", "e2m1", "", "", "", "", "", ""}}};
        const std::optional<Type> type = type_named(kTypes.at(kind).at(bit_field(bits, 7 + 3 * which, 3)));
        require_known(type.has_value());
        return {descriptor_of(descriptor), Elements(*type), bit_field(bits, 15 + which, 1) != 0};
    }

    [[nodiscard]] int depth() const { return std::array{16, 8, 32, 32, 64, 64}.at(kind); }

    u32 bits;
    int kind;
    int rows;  // of each CTA
    int columns;
};

// A row's scales are in one cell, which each quarter of the rows must repeat.
void apply_scales(Warp& warp, Cta& cta, const Shape& shape, int which, u32 address, int block, Matrix& matrix) {
    const u32 first = bit_field(shape.bits, which == 0 ? 29 : 4, 2);
    const int count = matrix.depth / block;
    if (first % count != 0) {
        fault("invalid operand: ", count, " scales cannot start at byte ", first);
    }
    for (int row = 0; row < matrix.rows; ++row) {
        const u8* scales = nullptr;
        for (u32 lane = row % kQuarterRows; lane < TensorMemory::kRows; lane += kQuarterRows) {
            const Span cell = locate_cells(cta, address, lane, row / kQuarterRows, 1);
            cell.record(warp, warp.tensor_access(false, false));
            if (scales != nullptr && std::memcmp(scales, cell.data + first, count) != 0) {
                fault("invalid operand: the quarters of tensor memory hold different scales for row ", row);
            }
            scales = cell.data + first;
        }
        for (int k = 0; k < matrix.depth; ++k) {
            const u8 code = scales[k / block];
            const float power = code == 0xff ? NAN : std::ldexp(1.0F, code - 127);
            matrix.values[k][row] *= bit_field(shape.bits, 23, 1) != 0 ? power : kE4M3.decode(code & 0x7f);
        }
    }
}

void accumulate(Warp& warp, Cta& cta, u32 address, const Matrix& a, const Matrix& b, bool adds, bool is_pair) {
    // 64 rows lie in the first half of each quarter. In a pair they fill two quarters, and half the columns move down.
    const int parts = a.rows == 64 && is_pair ? 2 : 1;
    const int width = b.rows / parts;
    for (int row = 0; row < a.rows; ++row) {
        std::array<float, Matrix::kMostRows> sums{};
        multiply_row(a, row, b, sums.data());
        for (int part = 0; part < parts; ++part) {
            const int lane = a.rows == 64 && !is_pair ? row / 16 * 32 + row % 16 : row + 64 * part;
            const Span span = locate_cells(cta, address, lane, 0, width);
            span.record(warp, warp.tensor_access(true, false));
            auto* cells = reinterpret_cast<u32*>(span.data);
            for (int column = 0; column < width; ++column) {
                cells[column] = bits_of(sums[part * width + column] + (adds ? as_float(cells[column]) : 0));
            }
        }
    }
}

// Each CTA of a pair has its own rows of a, and half of b.
Action tcgen05_mma(Decoder& decoder, int group) {
    const int kind = decoder.take_one_of(
        {"kind::f16", "kind::tf32", "kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
    const bool is_scaled = decoder.take("block_scale");
    const int block = decoder.take_number_after("block", 32);
    require_known(kind >= 0 && is_scaled == (kind >= kKindMxF8F6F4) && decoder.size() == (is_scaled ? 7 : 5) &&
                  !decoder[1].is_address);
    return [=, &d = decoder[0], a = decoder[1].value, b = decoder[2].value, descriptor = decoder[3].value,
            &a_scales = decoder[4], &b_scales = decoder[is_scaled ? 5 : 4],
            adds = decoder[decoder.size() - 1].value](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            const Shape shape(warp[descriptor][lane], kind, group);
            const std::vector<Cta*> ctas = ctas_of(warp, group);
            for (Cta* cta : ctas) {
                Matrix rows(shape.rows, shape.depth());
                Matrix columns(shape.columns, shape.depth());
                read_shared(warp, *cta, shape.operand(0, warp[a][lane]), 0, shape.rows, rows, 0);
                for (int half = 0; half < group; ++half) {
                    read_shared(warp, *ctas[half], shape.operand(1, warp[b][lane]), 0, shape.columns / group, columns,
                                half * shape.columns / group);
                }
                if (is_scaled) {
                    apply_scales(warp, *cta, shape, 0, warp.address(a_scales, lane), block, rows);
                    apply_scales(warp, *cta, shape, 1, warp.address(b_scales, lane), block, columns);
                }
                accumulate(warp, *cta, warp.address(d, lane), rows, columns, warp[adds][lane] % 2 == 1, group == 2);
            }
        }
    };
}

Action commit(Decoder& decoder) {
    require_known(decoder.take("mbarrier::arrive::one"));
    return [multicasts = decoder.take("multicast::cluster"), space = decoder.take_space(), &address = decoder[0],
            mask = decoder.value_or(1, kZero)](Warp& warp) {
        Cluster& cluster = warp.cta.cluster;
        Clock clock;
        warp.release(clock);
        clock.advance(warp.tensor_agent(), warp.open_group++);
        for (const int lane : LanesOf{warp.active}) {
            const Span barrier = locate(warp, lane, space, warp.address(address, lane), 8, 8);
            const u32 receivers = multicasts ? low_bits(warp[mask][lane], 16) : 1U << barrier.owner->rank;
            if (receivers >> cluster.ctas.size() != 0) {
                fault("invalid operand: a receiver is not in the cluster");
            }
            for (const int rank : LanesOf{receivers}) {
                Cta& cta = cluster.ctas[rank];
                const u32 offset = barrier.offset;
                cta.mbarrier(offset);
                cluster.signals.push_back(
                    {&warp, warp.pc, &cta, offset, true, [=, &cta] { cta.arrive(offset, 1, 0, clock); }});
            }
        }
    };
}

}  // namespace

Action decode_tcgen05(Decoder& decoder) {
    if (decoder.name() != "tcgen05") {
        return {};
    }
    const int group = decoder.take_number_after("cta_group::", 1);
    decoder.take_one_of({"b32", "b64"});
    if (decoder.take("mma")) {
        return tcgen05_mma(decoder, group);
    }
    if (decoder.take("cp")) {
        return copy_scales(decoder, group);
    }
    if (decoder.take("commit")) {
        return commit(decoder);
    }
    if (decoder.take_one_of({"fence::before_thread_sync", "fence::after_thread_sync"}) >= 0) {
        return do_nothing;
    }
    decoder.take_aligned();
    if (decoder.take("alloc")) {
        return allocate(decoder);
    }
    if (decoder.take("dealloc")) {
        return deallocate(decoder);
    }
    if (decoder.take("relinquish_alloc_permit")) {
        return [](Warp& warp) { tensor_memory_of(warp.cta).largest_request = 0; };
    }
    const int kind = decoder.take_one_of({"ld", "st", "wait::ld", "wait::st"});
    require_known(kind >= 0);
    return kind < 2 ? move_registers(decoder, kind == 1) : wait_for(kind == 3);
}

}  // namespace simulator
