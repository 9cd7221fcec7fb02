// Compares our declarations of cuBLASLt with the toolkit's.
#include <cublasLt.h>
#include <gtest/gtest.h>

#include <type_traits>

#include "cuda/cublaslt_api.h"

namespace gemmsmith::cuda::cublaslt::api {
namespace {

// Whether two types are passed alike. What a pointer points to must be of one size too, unless ours leaves that open.
template <typename Ours, typename Theirs>
constexpr bool alike() {
    if constexpr (std::is_void_v<Ours>) {
        return true;
    } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
        return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    } else {
        return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
    }
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool same_call(OurResult (* /*ours*/)(Ours...), TheirResult (* /*theirs*/)(Theirs...)) {
    return alike<OurResult, TheirResult>() && (alike<Ours, Theirs>() && ...);
}

TEST(CublasLtDeclarations, Functions) {
    const Functions ours;
#define EXPECT_SAME_CALL(result, name, ...) EXPECT_TRUE(same_call(ours.name, decltype(&::name){})) << #name;
    GEMMSMITH_CUBLASLT_FUNCTIONS(EXPECT_SAME_CALL)
#undef EXPECT_SAME_CALL
    EXPECT_EQ(sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t));
    EXPECT_EQ(offsetof(Heuristic, workspace_bytes), offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize));
}

#define EXPECT_SAME_VALUE(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(CublasLtDeclarations, Constants) {
    EXPECT_SAME_VALUE(kSuccess, CUBLAS_STATUS_SUCCESS);
    EXPECT_SAME_VALUE(kAllocationFailed, CUBLAS_STATUS_ALLOC_FAILED);
    EXPECT_SAME_VALUE(kInvalidValue, CUBLAS_STATUS_INVALID_VALUE);
    EXPECT_SAME_VALUE(kArchitectureMismatch, CUBLAS_STATUS_ARCH_MISMATCH);
    EXPECT_SAME_VALUE(kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED);
    EXPECT_SAME_VALUE(kFloat32, CUDA_R_32F);
    EXPECT_SAME_VALUE(kFloat16, CUDA_R_16F);
    EXPECT_SAME_VALUE(kBfloat16, CUDA_R_16BF);
    EXPECT_SAME_VALUE(kE4M3, CUDA_R_8F_E4M3);
    EXPECT_SAME_VALUE(kE5M2, CUDA_R_8F_E5M2);
    EXPECT_SAME_VALUE(kComputeFloat32, CUBLAS_COMPUTE_32F);
    EXPECT_SAME_VALUE(kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32);
    EXPECT_SAME_VALUE(kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    EXPECT_SAME_VALUE(kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    EXPECT_SAME_VALUE(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
    EXPECT_SAME_VALUE(kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB);
    EXPECT_SAME_VALUE(kSmCountTarget, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
    EXPECT_SAME_VALUE(kScalesOfA, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
    EXPECT_SAME_VALUE(kScalesOfB, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
    EXPECT_SAME_VALUE(kMaxWorkspaceBytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
    EXPECT_SAME_VALUE(kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
    EXPECT_SAME_VALUE(kAlignmentOfA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
    EXPECT_SAME_VALUE(kAlignmentOfB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
    EXPECT_SAME_VALUE(kAlignmentOfC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
    EXPECT_SAME_VALUE(kAlignmentOfD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
    EXPECT_SAME_VALUE(kAsStored, CUBLAS_OP_N);
    EXPECT_SAME_VALUE(kTransposed, CUBLAS_OP_T);
    EXPECT_SAME_VALUE(kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
#if CUBLAS_VERSION >= 120800
    EXPECT_SAME_VALUE(kE2M1, CUDA_R_4F_E2M1);
    EXPECT_SAME_VALUE(kScaleModeOfA, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
    EXPECT_SAME_VALUE(kScaleModeOfB, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
    EXPECT_SAME_VALUE(kScaleEach16InE4M3, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
#endif
}

}  // namespace
}  // namespace gemmsmith::cuda::cublaslt::api
