"""GEMMs that run in cuBLASLt, which is opened on first use."""

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, Tensor, split_pair
from gemmsmith._ops.binding import gemm_operator, in_layout
from gemmsmith._torch.decorator import operator


@gemm_operator
def cublaslt_gemm_nt(call: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """Writes `c + a @ b.T` into `d` with cuBLASLt, summing in FP32.

    It works on any GPU that cuBLASLt knows. The GEMM is queued on the current stream with no synchronisation, and
    may be captured in a CUDA graph. Tensors on the CPU are multiplied there.

    Args:
        a: [M, K] in bfloat16, float16, float32 (multiplied as TF32) or FP8 without scales. One of its strides is 1.
        b: [N, K] in `a`'s dtype, or in the other FP8 type. One of its strides is 1.
        d: The output, [M, N] in bfloat16, float16 or float32, with column stride 1 and any row stride.
        c: Added to the result. It has `d`'s shape and dtype, and may be `d` itself.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong, or cuBLASLt is missing or rejects the combination.
            `d` is left untouched.
        TypeError: An argument is not of the type shown.
    """
    getattr(native, call)(a, b, d, c)


cublaslt_gemm_nn = in_layout(cublaslt_gemm_nt, "cublaslt_gemm_nn", "`cublaslt_gemm_nt` with `b` given as [K, N].")
cublaslt_gemm_tt = in_layout(cublaslt_gemm_nt, "cublaslt_gemm_tt", "`cublaslt_gemm_nt` with `a` given as [K, M].")
cublaslt_gemm_tn = in_layout(
    cublaslt_gemm_nt, "cublaslt_gemm_tn", "`cublaslt_gemm_nt` with `a` given as [K, M] and `b` as [K, N]."
)


@operator(writes="d")
def cublaslt_nvfp4_gemm_nt(a: Pair, b: Pair, d: Tensor, c: Tensor | None = None) -> None:
    """Writes `c + a @ b.T` into `d` from NVFP4 operands, on a Blackwell GPU or on the CPU.

    Args:
        a: `(data, scales)`, both contiguous bytes. `data` is [M, K / 2], with the even E2M1 value in the low nibble,
            and K is a multiple of 32. `scales` is [ceil(M / 128), ceil(K / 64), 32, 4, 4], and holds the unsigned E4M3
            scale of row `r`'s block `j` of 16 values at `[r // 128, j // 4, r % 32, r % 128 // 32, j % 4]`.
        b: The same, with N for M.
        d: The output, [M, N] in bfloat16, float16 or float32, with column stride 1 and any row stride.
        c: Added to the result. It has `d`'s shape and dtype, and may be `d` itself.

    Raises:
        RuntimeError: As in `cublaslt_gemm_nt`, or the GPU has no FP4 tensor cores.
        TypeError: An argument is not of the type shown.
    """
    call = "cublaslt_nvfp4_gemm_nt"
    native.cublaslt_nvfp4_gemm_nt(*split_pair(call, "a", a), *split_pair(call, "b", b), d, c)
