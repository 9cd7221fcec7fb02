// The public GEMM calls. Those of one family differ only in their name, input types and suffix.
#pragma once

#include <cstdint>

namespace gemmsmith::ops {

enum class Inputs : std::uint8_t {
    kFP8,    // E4M3, E5M2 or FP4, each with its scales
    k16Bit,  // both BF16 or both FP16, without scales
    kAny,    // both of one floating-point type, or both FP8, without scales
};

// The shapes that a call takes. The order in memory is read from the strides, whatever the suffix.
enum class Suffix : std::uint8_t {
    kNT,  // a is [M, K] and b is [N, K]
    kNN,  // a is [M, K] and b is [K, N]
    kTN,  // a is [K, M] and b is [K, N]
    kTT,  // a is [K, M] and b is [N, K]
};

struct GemmCall {
    const char* name;
    Inputs inputs;
    Suffix suffix;
};

// A type for each family, so that a call can only be given to its own function in ops/gemm/gemm.h.
struct DenseCall : GemmCall {};
struct ContiguousCall : GemmCall {};
struct MaskedCall : GemmCall {};
struct KGroupedCall : GemmCall {};

inline constexpr DenseCall kFp8GemmNt{{"fp8_gemm_nt", Inputs::kFP8, Suffix::kNT}};
inline constexpr DenseCall kFp8GemmNn{{"fp8_gemm_nn", Inputs::kFP8, Suffix::kNN}};
inline constexpr DenseCall kFp8GemmTn{{"fp8_gemm_tn", Inputs::kFP8, Suffix::kTN}};
inline constexpr DenseCall kFp8GemmTt{{"fp8_gemm_tt", Inputs::kFP8, Suffix::kTT}};
inline constexpr DenseCall kBf16GemmNt{{"bf16_gemm_nt", Inputs::k16Bit, Suffix::kNT}};
inline constexpr DenseCall kBf16GemmNn{{"bf16_gemm_nn", Inputs::k16Bit, Suffix::kNN}};
inline constexpr DenseCall kBf16GemmTn{{"bf16_gemm_tn", Inputs::k16Bit, Suffix::kTN}};
inline constexpr DenseCall kBf16GemmTt{{"bf16_gemm_tt", Inputs::k16Bit, Suffix::kTT}};
inline constexpr DenseCall kSkipHeadMid{{"fp8_gemm_nt_skip_head_mid", Inputs::kFP8, Suffix::kNT}};

inline constexpr ContiguousCall kFp8ContiguousNt{{"m_grouped_fp8_gemm_nt_contiguous", Inputs::kFP8, Suffix::kNT}};
inline constexpr ContiguousCall kFp8ContiguousNn{{"m_grouped_fp8_gemm_nn_contiguous", Inputs::kFP8, Suffix::kNN}};
inline constexpr ContiguousCall kBf16ContiguousNt{{"m_grouped_bf16_gemm_nt_contiguous", Inputs::k16Bit, Suffix::kNT}};
inline constexpr ContiguousCall kBf16ContiguousNn{{"m_grouped_bf16_gemm_nn_contiguous", Inputs::k16Bit, Suffix::kNN}};

inline constexpr MaskedCall kFp8MaskedNt{{"m_grouped_fp8_gemm_nt_masked", Inputs::kFP8, Suffix::kNT}};
inline constexpr MaskedCall kBf16MaskedNt{{"m_grouped_bf16_gemm_nt_masked", Inputs::k16Bit, Suffix::kNT}};

// The nt call's operands are 1-D: each group's row-major matrix, one after another.
inline constexpr KGroupedCall kFp8KGroupedNt{{"k_grouped_fp8_gemm_nt_contiguous", Inputs::kFP8, Suffix::kNT}};
inline constexpr KGroupedCall kFp8KGroupedTn{{"k_grouped_fp8_gemm_tn_contiguous", Inputs::kFP8, Suffix::kTN}};
inline constexpr KGroupedCall kBf16KGroupedTn{{"k_grouped_bf16_gemm_tn_contiguous", Inputs::k16Bit, Suffix::kTN}};

inline constexpr const char* kGroupedMmName = "grouped_mm";

}  // namespace gemmsmith::ops
