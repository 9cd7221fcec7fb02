"""Operands for the drop-in's calls, each with the check of its result.

`python -m support.dropin_cases DEVICE` runs those that need only the kernels that `warmup` compiles.
"""

import json
import math
import sys

import torch

import gemmsmith
from support.data import A_BLOCK, B_BLOCK, BF16, FP8, ExactData, RandomData, each_part, real_values
from support.dropin import deep_gemm

GROUPS = 3
N = 256
K = 384
HEADS = 64
HEAD_SIZE = 128
PAGE = 64


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


class Gemm:
    """Exact operands, an output full of NaN, and what it should become."""

    def __init__(self, device, a_shape, b_shape, fp8, dtype):
        self.data = ExactData(device)
        self.a = self.data.quantized(a_shape, A_BLOCK) if fp8 else self.data.values(a_shape, BF16)
        self.b = self.data.quantized(b_shape, B_BLOCK) if fp8 else self.data.values(b_shape, BF16)
        self.d = torch.full((*a_shape[:-1], N), math.nan, dtype=dtype, device=device)
        self.expected = real_values(self.a, A_BLOCK) @ real_values(self.b, B_BLOCK).mT

    def spoil(self, rows):
        """Puts NaN in rows of `a` that the call must not use. In FP8, their scales get it."""
        (self.a if isinstance(self.a, torch.Tensor) else self.a[1])[rows] = math.nan

    def verify(self):
        self.data.judge(self.d, self.expected)
        self.d.fill_(math.nan)


class Dense(Gemm):
    def __init__(self, device, fp8=True, m=37, dtype=BF16):
        super().__init__(device, (m, K), (N, K), fp8, dtype)


class Contiguous(Gemm):
    """M is no multiple of the alignment, and the padding holds NaN."""

    def __init__(self, device, fp8=True, dtype=BF16, alignment=128):
        self.layout = int32([0] * 50 + [-1] * (alignment - 50) + [2] * 41, device)
        self.ends = int32([50, alignment, alignment + 41], device)
        m = len(self.layout)
        super().__init__(device, (m, K), (GROUPS, N, K), fp8, dtype)
        self.expected = self.expected[self.layout.clamp_min(0).long(), torch.arange(m, device=device)]
        self.expected[self.layout < 0] = 0
        self.spoil(self.layout < 0)


class Masked(Gemm):
    def __init__(self, device, fp8=True):
        super().__init__(device, (GROUPS, 32, K), (GROUPS, N, K), fp8, BF16)
        self.counts = int32([5, 0, 32], device)
        self.in_use = torch.arange(32, device=device) < self.counts[:, None]
        self.spoil(~self.in_use)

    def verify(self):
        self.data.judge(self.d[self.in_use], self.expected[self.in_use])
        self.d.fill_(math.nan)


class Indexer:
    """Two requests of two tokens each. The unpaged calls see the keys in order, as those of one request."""

    LENGTH = 3 * PAGE
    WIDTH = 60

    def __init__(self, device):
        data = ExactData(device)
        self.q = data.values((4, HEADS, HEAD_SIZE), FP8)
        self.weights = data.values((4, HEADS), torch.float32)
        keys, scales = data.quantized((self.LENGTH, HEAD_SIZE), A_BLOCK)
        self.kv = keys, scales.flatten()
        self.paged_q = self.q.view(2, 2, HEADS, HEAD_SIZE)
        pages = [tensor.view(torch.uint8).reshape(3, -1) for tensor in self.kv]
        self.cache = torch.cat(pages, dim=1).flip(0).view(3, PAGE, 1, HEAD_SIZE + 4)
        self.table = int32([[2, 1, 0]] * 2, device)
        self.starts = int32([0, 0, 0, 0], device)
        self.ends = int32([69, 70, 149, 150], device)
        scores = (self.q.float().double() @ real_values((keys, scales), A_BLOCK).T).relu()
        self.expected = (self.weights.double()[:, :, None] * scores).sum(dim=1)
        self.is_seen = torch.arange(self.LENGTH, device=device) < self.ends[:, None]

    def verify(self, logits, is_clean=False, dtype=torch.float32):
        """For a column for each key."""
        assert (logits.shape, logits.dtype) == (self.expected.shape, dtype)
        RandomData(logits.device).judge(logits[self.is_seen], self.expected[self.is_seen])
        assert not is_clean or logits[~self.is_seen].isneginf().all()

    def windows(self):
        """Starts and ends for compressed logits. The longest window has `WIDTH` keys."""
        return int32([9, 10, 89, 140], self.ends.device), self.ends

    def verify_compressed(self, logits, dtype=torch.float32):
        assert (logits.shape, logits.dtype) == ((4, self.WIDTH), dtype)
        assert logits.stride(0) * logits.itemsize % 1024 == 0
        for row, expected, start, end in zip(logits, self.expected, *self.windows(), strict=True):
            RandomData(logits.device).judge(row[: end - start], expected[start:end])


class Einsum(Gemm):
    """Operands of "bhr,hdr->bhd"."""

    def __init__(self, device, m=5):
        super().__init__(device, (GROUPS, m, K), (GROUPS, N, K), True, BF16)
        self.a = each_part(self.a, lambda tensor: tensor.transpose(0, 1))
        self.d = self.d.view(m, GROUPS, N)
        self.expected = self.expected.transpose(0, 1)


class Prenorm:
    def __init__(self, device, splits=2):
        self.data = ExactData(device)
        self.a = self.data.values((13, 512), BF16)
        self.b = self.data.values((24, 512), torch.float32)
        self.d = torch.full((splits, 13, 24), math.nan, device=device)
        self.squares = torch.full((splits, 13), math.nan, device=device)

    def verify(self):
        self.data.judge(self.d.sum(dim=0), self.a.double() @ self.b.double().T)
        self.data.judge(self.squares.sum(dim=0), self.a.double().square().sum(dim=1))


def run_all(device):
    for fp8, kind in [(True, "fp8"), (False, "bf16")]:
        for m in (1, 37, 300):
            case = Dense(device, fp8, m)
            getattr(deep_gemm, f"{kind}_gemm_nt")(case.a, case.b, case.d)
            case.verify()
        case = Contiguous(device, fp8)
        for layout in (case.layout, case.ends):
            gemm = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
            gemm(case.a, case.b, case.d, layout, use_psum_layout=layout is case.ends)
            case.verify()
        case = Masked(device, fp8)
        getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_masked")(case.a, case.b, case.d, case.counts, 12)
        case.verify()
    case = Einsum(device)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", case.a, case.b, case.d)
    case.verify()
    case = Prenorm(device)
    deep_gemm.tf32_hc_prenorm_gemm(case.a, case.b, case.d, case.squares, 2)
    case.verify()
    case = Indexer(device)
    case.verify_compressed(deep_gemm.fp8_fp4_mqa_logits(case.q, case.kv, case.weights, *case.windows(), case.WIDTH))
    keys = case.ends.view(2, 2), case.table, None, case.LENGTH
    case.verify(deep_gemm.fp8_fp4_paged_mqa_logits(case.paged_q, case.cache, case.weights, *keys))


if __name__ == "__main__":
    run_all(torch.device(sys.argv[1]))
    print(json.dumps(gemmsmith.stats()))
