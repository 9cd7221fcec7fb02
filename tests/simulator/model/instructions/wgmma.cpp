// Hopper's wgmma. Each warp computes its 16 rows at once, but its registers and shared memory count as in use until the
// wait, and touching them before that is reported.
#include "matrices.h"

namespace simulator {
namespace {

constexpr int kWarpRows = 16;

Descriptor descriptor_in(const Warp& warp, Register name) {
    constexpr std::array<u32, 4> kSwizzles = {16, 128, 64, 32};
    const u64 bits = (warp[name][0] >> 32 << 32) | warp.uniform(name);
    return {bits, kSwizzles.at(bits >> 62)};
}

void require_fence(const Warp& warp, const std::vector<Register>& names) {
    for (const Register name : names) {
        if (warp.wgmma_fences == 0 || (name >= 0 && warp.register_uses[name].needs_fences > warp.wgmma_fences)) {
            fault("missing wgmma.fence: none has run since a register of this wgmma was written");
        }
    }
}

Action mma_async(Decoder& decoder) {
    const std::string shape(decoder.take_after("m64n").value_or(""));
    require_known(!shape.empty() && decoder.take("f32"));
    const int width = std::stoi(shape);
    const Elements left(decoder.take_type());
    const Elements right(decoder.take_type());
    const int depth = 256 / left.bits();
    const bool in_registers = decoder[1].items.size() > 1;
    return [=, &d = decoder[0].items, &a = decoder[1].items, b = decoder[2].value, adds = decoder[3].value,
            signs = std::array{decoder[4].value, decoder[5].value}, a_transposed = decoder.value_or(6, kZero),
            b_transposed = decoder.value_or(in_registers ? 6 : 7, kZero)](Warp& warp) {
        require_known(warp.uniform(signs[0]) == 1 && warp.uniform(signs[1]) == 1);
        const bool accumulates = warp[adds][0] % 2 == 1;
        require_fence(warp, accumulates ? d : std::vector{kZero});
        Matrix rows(kWarpRows, depth);
        Matrix columns(width, depth);
        if (in_registers) {
            require_fence(warp, a);
            read_fragments(warp, a, left, rows);
        } else {
            read_shared(warp, warp.cta, {descriptor_in(warp, a[0]), left, warp[a_transposed][0] != 0},
                        warp.index % 4 * kWarpRows, kWarpRows, rows, 0);
        }
        read_shared(warp, warp.cta, {descriptor_in(warp, b), right, warp[b_transposed][0] != 0}, 0, width, columns, 0);
        multiply_into_registers(warp, rows, columns, accumulates ? &d : nullptr, d);
        for (const Register name : d) {
            warp.register_uses[name] = {.busy_until = warp.open_group};
        }
    };
}

}  // namespace

Action decode_wgmma(Decoder& decoder) {
    if (decoder.name() != "wgmma") {
        return {};
    }
    decoder.take_aligned();
    if (decoder.take("fence")) {
        return [](Warp& warp) { ++warp.wgmma_fences; };
    }
    if (decoder.take("commit_group")) {
        return [](Warp& warp) { ++warp.open_group; };
    }
    if (decoder.take("wait_group")) {
        return [pending = decoder[0].value](Warp& warp) {
            const u32 committed = warp.open_group - 1;
            warp.finished_groups =
                std::max(warp.finished_groups, committed - std::min(committed, warp.uniform(pending)));
            warp.clock.advance(warp.tensor_agent(), warp.finished_groups);
        };
    }
    require_known(decoder.take("mma_async"));
    return mma_async(decoder);
}

}  // namespace simulator
