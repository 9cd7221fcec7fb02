#include "ops/args/packed_block.h"

#include <span>
#include <vector>

#include "dispatch/verify/host_copy.h"
#include "kernels/common/arithmetic.h"
#include "ops/args/overlap.h"

namespace gemmsmith::ops {
namespace {

constexpr u32 kEachByte = 0x01010101;
constexpr u32 kByteOfOne = 127;
constexpr u32 kByteOfNan = 255;

// What the bytes after each word's first, which only blocks of 32 use, have in common over a whole tensor.
struct LaterBytes {
    u32 mask;                   // selects those that K reaches
    bool matter = false;        // the two blocks give different scales
    bool are_no_scales = true;  // they are all 0 or NaN, which no quantiser gives to finite values
    bool may_be_filler = true;  // they are all 0, NaN or 1.0, with which packers fill unused bytes

    void add(u32 word) {
        const auto all_are = [&](u32 byte) { return ((word ^ byte * kEachByte) & mask) == 0; };
        if (!all_are(word & 0xff)) {
            const bool no_scales = all_are(0) || all_are(kByteOfNan);
            matter = true;
            are_no_scales = are_no_scales && no_scales;
            may_be_filler = may_be_filler && (no_scales || all_are(kByteOfOne));
        }
    }
};

void add_words(LaterBytes& bytes, const u32* words, const Tensor& layout, int axis) {
    if (axis == layout.rank) {
        bytes.add(*words);
        return;
    }
    const std::int64_t size = layout.strides[axis] == 0 ? 1 : layout.shape[axis];
    for (std::int64_t index = 0; index < size; ++index) {
        add_words(bytes, words + index * layout.strides[axis], layout, axis + 1);
    }
}

// Reads the scales. Empty if their shape shows the block, if both blocks give the same values, or if they cannot be
// read.
std::optional<LaterBytes> deciding_bytes(const char* call, const std::optional<Tensor>& scales, std::int64_t k,
                                         const CallContext& context) {
    if (!scales || !fits_both_blocks(scales, k)) {
        return std::nullopt;
    }
    const dispatch::Reader reader(call, scales->device, context.stream);
    if (!Argument(call, "", *scales).has_elements() || !reader.can_read()) {
        return std::nullopt;
    }
    std::vector<u32> words(span_bytes(*scales) / sizeof(u32));
    reader.read(words.data(), scales->data, std::span(words).size_bytes());
    LaterBytes bytes{.mask = 0xffffffffU >> (32 - 8 * ceil_div(k, kMxScaleBlock)) & ~0xffU};
    add_words(bytes, words.data(), *scales, 0);
    return bytes.matter ? std::optional(bytes) : std::nullopt;
}

[[noreturn]] void refuse_default(const char* call, Name name, std::int64_t k, int block, const char* fix) {
    refuse(call, name, "'s scales are one packed word for ", k, " elements of K, which fits blocks of ", kMxScaleBlock,
           " and of ", kScaleBlock, ", and its bytes do not show the default of ", block, ". ", fix);
}

}  // namespace

void require_words_show_block(const Argument& weight, const std::optional<Tensor>& scales, int block, const char* fix,
                              const CallContext& context) {
    const std::optional<LaterBytes> bytes = deciding_bytes(weight.call(), scales, weight.columns(), context);
    if (bytes && bytes->may_be_filler != (block == kScaleBlock)) {
        refuse_default(weight.call(), weight.name(), weight.columns(), block, fix);
    }
}

void require_words_show_default(const char* call, const GemmArguments& arguments, std::int64_t k,
                                const CallContext& context) {
    if (k > kScaleBlock || arguments.recipe.is_given()) {
        return;
    }
    const auto require = [&](Name name, const std::optional<Tensor>& scales) {
        const std::optional<LaterBytes> bytes = deciding_bytes(call, scales, k, context);
        if (bytes && !bytes->are_no_scales) {
            refuse_default(call, name, k, kScaleBlock,
                           "Say which with a recipe, as in recipe=(1, 1, 32), or with recipe_a and recipe_b.");
        }
    };
    require({"a"}, arguments.a_scales);
    require({"b"}, arguments.b_scales);
}

}  // namespace gemmsmith::ops
