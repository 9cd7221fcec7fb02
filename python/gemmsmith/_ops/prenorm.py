"""The GEMM that comes before a hyper-connection's normalisation."""

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Tensor
from gemmsmith._torch.decorator import operator


@operator(writes="d sqr_sum")
def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """Writes `a @ b.T` into `d`, and the sum of the squares of each row of `a` into `sqr_sum`, in one pass over `a`.

    It runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and may be
    captured in a CUDA graph.

    Args:
        a: [M, K] in bfloat16. Any strides; contiguous rows that are aligned to 16 bytes are fastest.
        b: [N, K] in float32, with strides like `a`'s. Each value is rounded to the nearest TF32.
        d: [M, N] in float32, with column stride 1.
        sqr_sum: [M] in float32.
        num_splits: With it, `d` is [num_splits, M, N] and `sqr_sum` is [num_splits, M], and the caller adds up their
            slices. Each covers a run of 64-wide blocks of K, and the first `ceil(K / 64) % num_splits` runs are one
            block longer. A slice with no blocks gets zeros.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong, or an output overlaps another tensor. Nothing is
            written.
        TypeError: An argument is not of the type shown.
    """
    native.tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits)
