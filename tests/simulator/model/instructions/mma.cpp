// The warp-level matrix instructions: mma.sync, ldmatrix and stmatrix.
#include <cstring>

#include "matrices.h"

namespace simulator {
namespace {

Action mma_sync(Decoder& decoder) {
    const int depth = decoder.take_number_after("m16n8k", 0);
    require_known(depth > 0 && decoder.take("row") && decoder.take("col") && decoder.take("f32") &&
                  decoder.take("f32"));
    const Elements left(decoder.take_type());
    const Elements right(decoder.take_type());
    return [=, &d = decoder[0].items, &a = decoder[1].items, &b = decoder[2].items, &c = decoder[3].items](Warp& warp) {
        Matrix rows(16, depth);
        Matrix columns(8, depth);
        read_fragments(warp, a, left, rows);
        read_fragments(warp, b, right, columns);
        multiply_into_registers(warp, rows, columns, &c, d);
    };
}

// Lanes 8i to 8i + 7 give the addresses of matrix i's rows, of eight 16-bit elements each.
Action move_matrices(Decoder& decoder, bool stores) {
    const bool transposes = decoder.take("trans");
    const int count = decoder.take_number_after("x", 0);
    require_known(decoder.take("m8n8") && decoder.take("b16"));
    return [=, space = decoder.take_space(), &fragments = decoder[stores ? 1 : 0].items,
            &address = decoder[stores ? 0 : 1]](Warp& warp) {
        std::array<Span, kLanes> rows;
        for (int lane = 0; lane < 8 * count; ++lane) {
            rows[lane] = locate(warp, lane, space, warp.address(address, lane), 16, 16);
            rows[lane].record(warp, warp.access(stores));
        }
        for (int matrix = 0; matrix < count; ++matrix) {
            for (int lane = 0; lane < kLanes; ++lane) {
                u64 word = warp[fragments[matrix]][lane];
                for (std::size_t half = 0; half < 2; ++half) {
                    const std::size_t outer = lane / 4;
                    const std::size_t inner = std::size_t{2} * (lane % 4) + half;
                    u8* element = rows[std::size_t{8} * matrix + (transposes ? inner : outer)].data +
                                  2 * (transposes ? outer : inner);
                    u8* held = reinterpret_cast<u8*>(&word) + 2 * half;
                    std::memcpy(stores ? element : held, stores ? held : element, 2);
                }
                warp.write(stores ? kSink : fragments[matrix], lane, word);
            }
        }
    };
}

}  // namespace

Action decode_mma(Decoder& decoder) {
    const std::string_view name = decoder.name();
    if (name != "mma" && name != "ldmatrix" && name != "stmatrix") {
        return {};
    }
    decoder.take_aligned();
    return name == "mma" ? mma_sync(decoder) : move_matrices(decoder, name == "stmatrix");
}

}  // namespace simulator
