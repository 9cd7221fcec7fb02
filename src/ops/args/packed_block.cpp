#include "ops/args/packed_block.h"

#include <algorithm>
#include <span>
#include <vector>

#include "core/settings.h"
#include "dispatch/verify/host_copy.h"
#include "kernels/common/arithmetic.h"
#include "launch/tuning.h"

namespace gemmsmith::ops {
namespace {

constexpr u32 kEachByte = 0x01010101;
constexpr u32 kByteOfOne = 127;
constexpr u32 kByteOfNan = 255;

// What the bytes after each word's first, which only blocks of 32 use, have in common over a whole tensor.
class LaterBytes {
public:
    explicit LaterBytes(std::int64_t k) : mask_(0xffffffffU >> (32 - 8 * ceil_div(k, kMxScaleBlock)) & ~0xffU) {}

    void add(u32 word) {
        if (all_are(word & 0xff, word)) {
            return;
        }
        const bool no_scales = all_are(0, word) || all_are(kByteOfNan, word);
        matter_ = true;
        are_no_scales_ = are_no_scales_ && no_scales;
        may_be_filler_ = may_be_filler_ && (no_scales || all_are(kByteOfOne, word));
    }

    [[nodiscard]] bool matter() const { return matter_; }
    // 0 and NaN: no quantiser gives those to finite values.
    [[nodiscard]] bool are_no_scales() const { return are_no_scales_; }
    // Those, or 1.0, with which packers fill unused bytes too.
    [[nodiscard]] bool may_be_filler() const { return may_be_filler_; }

private:
    [[nodiscard]] bool all_are(u32 byte, u32 word) const { return ((word ^ byte * kEachByte) & mask_) == 0; }

    u32 mask_;
    bool matter_ = false;  // the two blocks give different scales
    bool are_no_scales_ = true;
    bool may_be_filler_ = true;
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

// In elements, from the first to the last. 0 if there are none.
std::int64_t reach_of(const Tensor& tensor) {
    std::int64_t reach = 1;
    for (int axis = 0; axis < tensor.rank; ++axis) {
        if (tensor.shape[axis] == 0) {
            return 0;
        }
        reach += (tensor.shape[axis] - 1) * tensor.strides[axis];
    }
    return reach;
}

// Empty if the shape leaves no doubt, if both blocks give the same scales, or if nothing can be read.
std::optional<LaterBytes> deciding_bytes(const char* call, const std::optional<Tensor>& scales, std::int64_t k,
                                         const CallContext& context) {
    if (!scales || !fits_both_blocks(scales, k) || settings.compiles_only || engine::thread_tuning().lists) {
        return std::nullopt;
    }
    const Reader reader(call, scales->device, context.stream);
    const std::int64_t reach = reach_of(*scales);
    if (reach == 0 || !reader.can_read()) {
        return std::nullopt;
    }
    std::vector<u32> words(reach);
    reader.read(words.data(), scales->data, std::span(words).size_bytes());
    LaterBytes bytes(k);
    add_words(bytes, words.data(), *scales, 0);
    return bytes.matter() ? std::optional(bytes) : std::nullopt;
}

[[noreturn]] void refuse_default(const char* call, const char* name, std::int64_t k, int block, const char* fix) {
    refuse(call, name, "'s scales are one packed word for ", k, " elements of K, which fits blocks of ", kMxScaleBlock,
           " and of ", kScaleBlock, ", and its bytes do not show the default of ", block, ". ", fix);
}

}  // namespace

void require_words_show_block(const char* call, const char* name, const std::optional<Tensor>& scales, std::int64_t k,
                              int block, const char* fix, const CallContext& context) {
    const std::optional<LaterBytes> bytes = deciding_bytes(call, scales, k, context);
    if (bytes && bytes->may_be_filler() != (block == kScaleBlock)) {
        refuse_default(call, name, k, block, fix);
    }
}

void require_words_show_default(const char* call, const GemmArguments& arguments, std::int64_t k,
                                const CallContext& context) {
    if (k > kScaleBlock || arguments.recipe.both || arguments.recipe.a) {
        return;
    }
    const auto require = [&](const char* name, const std::optional<Tensor>& scales) {
        const std::optional<LaterBytes> bytes = deciding_bytes(call, scales, k, context);
        if (bytes && !bytes->are_no_scales()) {
            refuse_default(call, name, k, kScaleBlock,
                           "Say which with a recipe, as in recipe=(1, 1, 32), or with recipe_a and recipe_b.");
        }
    };
    require("a", arguments.a_scales);
    require("b", arguments.b_scales);
}

}  // namespace gemmsmith::ops
