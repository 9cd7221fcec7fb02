// TMA: `cp.async.bulk` and `cp.reduce.async.bulk`, with or without a tensor map, and the editing of maps.
#include <algorithm>
#include <cstring>
#include <utility>

#include "../tensor_map.h"
#include "decoder.h"

namespace simulator {
namespace {

constexpr u32 kMapBytes = 128;

// One side of a copy. It is contiguous in shared memory, apart from its swizzle.
struct Box {
    struct Row {
        u32 offset;  // in the box, as it would be in global memory
        Span span;
    };

    u32 bytes = 0;          // that the mbarrier counts
    std::vector<Row> rows;  // the parts that lie inside the tensor
    u32 swizzle_bytes = 16;
    u32 spread = 1;  // 2 where FP4 is padded to a byte for each value
    u32 map_type = 0;

    void record(const Warp& warp, const Access& access) const {
        for (const Row& row : rows) {
            row.span.record(warp, access);
        }
    }

    // Calls `visit(in shared memory, offset, bytes)` for each run of bytes.
    template <typename Visit>
    void each_chunk(const Span& shared, const Visit& visit) const {
        for (u32 offset = 0; offset < bytes; offset += kChunkBytes / spread) {
            visit(&shared.owner->shared[swizzled(static_cast<u32>(shared.offset) + offset * spread, swizzle_bytes)],
                  offset, kChunkBytes / spread);
        }
    }
};

TensorMap& map_in(const Span& span) {
    auto& map = *reinterpret_cast<TensorMap*>(span.data);
    if (map.mark != TensorMap::kMark) {
        fault("invalid operand: the address is not that of a tensor map");
    }
    return map;
}

Box box_of_tensor(Warp& warp, int lane, const Operand& operand) {
    const Span place = locate(warp, lane, Space::kGeneric, warp.address(operand, lane), kMapBytes, 64);
    if (place.allocation != nullptr && !warp.cta.acquired_maps.contains(warp.address(operand, lane))) {
        fault("missing fence.proxy.tensormap: the CTA has not acquired this map in global memory");
    }
    place.record(warp, warp.access(false));
    const TensorMap& map = map_in(place);
    const i64 bits = map.element_bits;
    const u32 row_bytes = map.box[0] * bits / 8;
    Box box{.bytes = row_bytes,
            .swizzle_bytes = map.swizzle_bytes,
            .spread = map.type == TensorMap::kPaddedFp4 ? 2U : 1U,
            .map_type = map.type};
    require_known(box.swizzle_bytes == kChunkBytes || box.swizzle_bytes == row_bytes * box.spread);
    const auto origin = [&](u32 axis) { return i64{static_cast<int>(warp[operand.items[axis]][lane])}; };
    if (operand.items.size() != map.rank || (map.address + origin(0) * bits / 8) % kChunkBytes != 0) {
        fault("invalid operand: the map has ", map.rank, " axes, and a box must start at a multiple of 16 bytes");
    }
    for (u32 axis = 1; axis < map.rank; ++axis) {
        box.bytes *= map.box[axis];
    }
    const i64 first = std::max<i64>(origin(0), 0);
    const i64 end = std::min<i64>(origin(0) + map.box[0], static_cast<i64>(map.shape[0]));
    for (u32 row = 0; row < box.bytes / row_bytes; ++row) {
        u64 address = map.address + first * bits / 8;
        bool is_inside = first < end;
        for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
            const u64 index = origin(axis) + rest % map.box[axis];
            is_inside &= index < map.shape[axis];
            address += index * map.byte_strides[axis - 1];
        }
        if (is_inside) {
            box.rows.push_back({static_cast<u32>(i64{row} * row_bytes + (first - origin(0)) * bits / 8),
                                locate(warp, lane, Space::kGlobal, address, (end - first) * bits / 8, kChunkBytes)});
        }
    }
    return box;
}

// The box is `operand`. A size follows the two addresses if it has no tensor map.
class BoxOperand {
public:
    BoxOperand(const Decoder& decoder, int index, Space space, bool has_map)
        : operand_(decoder[index]), size_(decoder.value_or(2, kZero)), space_(space), has_map_(has_map) {}

    [[nodiscard]] Box box(Warp& warp, int lane) const {
        if (has_map_) {
            return box_of_tensor(warp, lane, operand_);
        }
        const u32 bytes = warp[size_][lane];
        if (bytes % kChunkBytes != 0) {
            fault("invalid operand: the size is ", bytes, ", which is not a multiple of 16");
        }
        return {bytes, {{0, locate(warp, lane, space_, warp.address(operand_, lane), bytes, kChunkBytes)}}};
    }

    [[nodiscard]] Span other_side(Warp& warp, int lane, Space space, const Operand& address, const Box& box) const {
        return locate(warp, lane, space, warp.address(address, lane), u64{box.bytes} * box.spread, has_map_ ? 128 : 16);
    }

private:
    const Operand& operand_;
    Register size_;
    Space space_;
    bool has_map_;
};

void fill_shared(const Box& box, const Span& target) {
    std::vector<u8> dense(box.bytes);
    for (const Box::Row& row : box.rows) {
        std::memcpy(&dense[row.offset], row.span.data, row.span.bytes);
    }
    for (u32 offset = 0; box.map_type == TensorMap::kTensorFloat32 && offset < box.bytes; offset += 4) {
        float value = 0;
        std::memcpy(&value, &dense[offset], 4);
        const u32 rounded = kTf32.encode(value) << kTf32Shift;
        std::memcpy(&dense[offset], &rounded, 4);
    }
    std::memset(target.data, kPoison, target.bytes);
    box.each_chunk(target, [&](u8* shared, u32 offset, u32 bytes) { std::memcpy(shared, &dense[offset], bytes); });
}

void start_load(Warp& warp, const std::shared_ptr<const Box>& box, const Span& target, Cta& signalled, u32 barrier) {
    const Access access = warp.unfinished_access(true, true);
    signalled.mbarrier(barrier);
    target.record(warp, access);
    const u32 time = warp.time();
    Clock clock;
    warp.release(clock);
    const auto finish = [=, &signalled] {
        fill_shared(*box, locate_shared(*target.owner, target.offset, target.bytes));
        target.finish(access, time);
        Access read = access;
        read.writes = false;
        for (const Box::Row& row : box->rows) {
            row.span.finish(read, time);
        }
        signalled.arrive(barrier, 0, -i64{box->bytes}, clock);
    };
    signalled.cluster.signals.push_back({&warp, warp.pc, &signalled, barrier, false, finish});
}

// To shared memory. With `cta_group::2` the mbarrier may be in the other CTA of the receiver's pair.
Action bulk_load(Decoder& decoder, bool has_map) {
    const bool multicasts = decoder.take("multicast::cluster");
    const bool pairs = decoder.take_number_after("cta_group::", 1) == 2;
    const Space to = decoder.take("shared::cluster") ? Space::kCluster : Space::kShared;
    const Space from = decoder.take("global") ? Space::kGlobal : Space::kShared;
    require_known(decoder.take("shared::cta") == (to == Space::kShared || from == Space::kShared));
    const int next = has_map ? 2 : 3;
    return [=, source = BoxOperand(decoder, 1, from, has_map), &address = decoder[0], &signal = decoder[next],
            mask = decoder.value_or(next + 1, kZero)](Warp& warp) {
        std::deque<Cta>& ctas = warp.cta.cluster.ctas;
        for (const int lane : LanesOf{warp.active}) {
            const auto box = std::make_shared<const Box>(source.box(warp, lane));
            box->record(warp, warp.unfinished_access(false, true));
            const Span target = source.other_side(warp, lane, to, address, *box);
            const Span barrier = locate(warp, lane, Space::kCluster, warp.address(signal, lane), 8, 8);
            const u32 receivers = multicasts ? low_bits(warp[mask][lane], 16) : 1U << target.owner->rank;
            if (receivers >> ctas.size() != 0 || (barrier.owner->rank ^ target.owner->rank) > (pairs ? 1 : 0)) {
                fault("invalid operand: a receiver is not in the cluster, or the mbarrier is not the receiver's");
            }
            for (const int rank : LanesOf{receivers}) {
                start_load(warp, box, locate_shared(ctas[rank], target.offset, target.bytes),
                           ctas[pairs ? rank / 2 * 2 + barrier.owner->rank % 2 : rank], barrier.offset);
            }
        }
    };
}

Type type_to_reduce(const Box& box) {
    constexpr u32 kInt32 = 3;
    switch (box.map_type) {
        case TensorMap::kFloat16:
            return *type_named("f16");
        case TensorMap::kBfloat16:
            return *type_named("bf16");
        case TensorMap::kFloat32:
            return *type_named("f32");
        default:
            require_known(box.map_type == kInt32);
            return *type_named("s32");
    }
}

void write_row(const Span& to, const u8* from, std::optional<Reduction> reduction, const Type& type) {
    if (!reduction) {
        std::memcpy(to.data, from, to.bytes);
    }
    for (u64 offset = 0; reduction && offset < to.bytes; offset += type.bytes()) {
        u64 old = 0;
        u64 operand = 0;
        std::memcpy(&old, to.data + offset, type.bytes());
        std::memcpy(&operand, from + offset, type.bytes());
        const u64 result = reduce(*reduction, type, old, operand);
        std::memcpy(to.data + offset, &result, type.bytes());
    }
}

CopyGroups<BulkStore>& stores_of(Warp& warp, int lane) {
    warp.bulk_stores.resize(kLanes);
    return warp.bulk_stores[lane];
}

// To global memory.
Action bulk_store(Decoder& decoder, bool has_map, bool reduces) {
    require_known(decoder.take("global") && decoder.take("shared::cta"));
    const std::optional<Reduction> reduction = reduces ? decoder.take_reduction() : std::nullopt;
    const Type named = reduces && !has_map ? decoder.take_type() : Type{};
    return [=, target = BoxOperand(decoder, 0, Space::kGlobal, has_map), &address = decoder[1]](Warp& warp) {
        const Access reading = warp.unfinished_access(false, true);
        Access writing = warp.unfinished_access(true, true);
        writing.is_strong = reduces;
        for (const int lane : LanesOf{warp.active}) {
            const auto box = std::make_shared<const Box>(target.box(warp, lane));
            const auto dense = std::make_shared<std::vector<u8>>(box->bytes);
            const Span source = target.other_side(warp, lane, Space::kShared, address, *box);
            const Type type = reduces && has_map ? type_to_reduce(*box) : named;
            source.record(warp, reading);
            box->record(warp, writing);
            const auto read = [=](u32 time) {
                box->each_chunk(source, [&](u8* from, u32 at, u32 bytes) { std::memcpy(&(*dense)[at], from, bytes); });
                source.finish(reading, time);
            };
            const auto write = [=](u32 time) {
                for (const Box::Row& row : box->rows) {
                    write_row(row.span, &(*dense)[row.offset], reduction, type);
                    row.span.finish(writing, time);
                }
            };
            stores_of(warp, lane).copies.push_back({stores_of(warp, lane).committed, warp.pc, read, write});
        }
    };
}

Action wait_for_stores(Decoder& decoder) {
    return [only_reads = decoder.take("read"), pending = decoder[0].value](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            auto& [stores, committed] = stores_of(warp, lane);
            auto store = stores.begin();
            for (; store != stores.end() && store->group + warp[pending][lane] < committed; ++store) {
                if (store->read) {
                    std::exchange(store->read, nullptr)(warp.time());
                }
                if (!only_reads) {
                    store->write(warp.time());
                }
            }
            stores.erase(stores.begin(), only_reads ? stores.begin() : store);
        }
    };
}

Action publish_map(Decoder& decoder) {
    decoder.take_ordering();
    require_known(decoder.take("global") && decoder.take("shared::cta") && decoder.take("tensormap::generic"));
    decoder.take_aligned();
    return [&to = decoder[0], &from = decoder[1]](Warp& warp) {
        const Span source = locate(warp, 0, Space::kShared, warp.address(from, 0), kMapBytes, kMapBytes);
        const Span target = locate(warp, 0, Space::kGlobal, warp.address(to, 0), kMapBytes, 64);
        source.record(warp, warp.access(false));
        target.record(warp, warp.access(true));
        std::memcpy(target.data, source.data, kMapBytes);
    };
}

Action edit_map(Decoder& decoder) {
    enum Field { kAddress, kSize, kStride };
    const int field = decoder.take_one_of({"global_address", "global_dim", "global_stride"});
    require_known(field >= 0 && decoder.take("replace") && decoder.take("tile") && decoder.take("b1024"));
    return [field, space = decoder.take_space(), type = decoder.take_type(), &address = decoder[0],
            axis = decoder[1].value, source = decoder[decoder.size() - 1].value](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            const Span span = locate(warp, lane, space, warp.address(address, lane), kMapBytes, kMapBytes);
            span.record(warp, warp.access(true));
            TensorMap& map = map_in(span);
            const u64 index = warp[axis][lane];
            u64& target =
                field == kAddress ? map.address : (field == kSize ? map.shape.at(index) : map.byte_strides.at(index));
            target = type.extend(warp[source][lane]);
        }
    };
}

}  // namespace

Action decode_bulk_copy(Decoder& decoder) {
    if (decoder.name() == "tensormap") {
        return decoder.take("cp_fenceproxy") ? publish_map(decoder) : edit_map(decoder);
    }
    if (decoder.name() != "cp" || !decoder.take("bulk")) {
        return {};
    }
    decoder.take("async");
    if (decoder.take("commit_group")) {
        return [](Warp& warp) {
            for (const int lane : LanesOf{warp.active}) {
                ++stores_of(warp, lane).committed;
            }
        };
    }
    if (decoder.take("wait_group")) {
        return wait_for_stores(decoder);
    }
    const bool has_map = decoder.take("tensor");
    decoder.take_one_of({"1d", "2d", "3d", "4d", "5d"});
    decoder.take("tile");
    decoder.take_cache_hints();
    if (decoder.take("prefetch")) {
        require_known(decoder.take("L2") && decoder.take("global"));
        return [source = BoxOperand(decoder, 0, Space::kGlobal, true), has_map](Warp& warp) {
            for (const int lane : LanesOf{has_map ? warp.active : 0}) {
                std::ignore = source.box(warp, lane);
            }
        };
    }
    if (decoder.take("bulk_group")) {
        return bulk_store(decoder, has_map, decoder.take("reduce"));
    }
    require_known(decoder.take("mbarrier::complete_tx::bytes"));
    return bulk_load(decoder, has_map);
}

}  // namespace simulator
