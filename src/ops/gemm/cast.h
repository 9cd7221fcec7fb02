// GEMMs whose output is FP8 with scales, or stochastically rounded BF16. Every family of calls comes through
// run_with_cast, which runs the GEMM into a workspace and then a kernel that casts.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

// With no scales and no stochastic rounding there is no cast.
struct CastArguments {
    // Makes d E4M3: the result in BF16, quantised along its rows. They are FP32 or packed UE8M0, and have d's shape
    // with its last size in blocks. With fewer dimensions than d, the last of them is for all the rest of d's.
    std::optional<Tensor> scales;
    std::int64_t block = 0;  // 0 for the one that the scales' shape shows

    // The rest is for DeepGEMM's epilogue classes.
    bool stochastic = false;
    bool tiled_scales = false;  // they are words, [ceil(rows / 128), words, 128], whose last dimension is shuffled
    std::optional<double> clamp;
    double least_magnitude = 0;
    std::optional<Tensor> clamped_count;  // one int32, which is added to
};

// A call's layout, and what kind it is.
struct CastLayout {
    Grouping kind = Grouping::kNone;  // only kRowEnds and kMasked differ from kNone
    std::optional<Tensor> entries;
};

inline CastLayout cast_layout(const ContiguousGroups& groups) {
    return {groups.use_psum_layout ? Grouping::kRowEnds : Grouping::kNone, groups.grouped_layout};
}

inline CastLayout cast_layout(const MaskedGroups& groups) {
    return {Grouping::kMasked, groups.masked_m};
}

inline CastLayout cast_layout(const KGroups& groups) {
    return {Grouping::kNone, groups.grouped_layout};
}

// `multiply` checks and runs the call. It gets the arguments with a d in the workspace, or as they are if there is no
// cast. Bad arguments throw Error before any write.
void run_with_cast(const char* call, const GemmArguments& arguments, const CastArguments& cast,
                   const CastLayout& layout, const CallContext& context,
                   const std::function<void(const GemmArguments&)>& multiply);

// `groups` is the one argument that the call's family has for them, if any.
template <typename Call, typename... Groups>
void gemm_with_cast(const Call& call, const GemmArguments& arguments, const CastArguments& cast,
                    const CallContext& context, const Groups&... groups) {
    run_with_cast(call.name, arguments, cast, CastLayout{cast_layout(groups)...}, context,
                  [&](const GemmArguments& plain) { gemm(call, plain, groups..., context); });
}

}  // namespace gemmsmith::ops
