"""Small calls that between them reach every kernel. Each has `run`, and `verify`, which also checks the result."""

from functools import partial

import torch

import gemmsmith
from support.batched import Einsum, SkipHeadMid, Syrk
from support.data import A_BLOCK, BF16, E5M2, FP4, FP4_WEIGHTS, FP8, MX_BLOCK, PER_ROW, ExactData
from support.dense import DenseGemm
from support.far_scales import BLOCKS_32X32, FORMATS_OF_32, MXFP8, FarScales
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.indexer import PagedIndexer, UnpagedIndexer
from support.memory import ALIGNED_COLUMNS, ODD_PITCH
from support.moe import make_tokens
from support.picked_weights import PickedWeights, any_bytes
from support.prepacked import BY_MXFP8, PackedContiguous, PackedDense, PackedMasked
from support.sparse_indexer import SparseIndexer
from support.whole_scales import assert_near

CPU = torch.device("cpu")
FP16, FP32 = torch.float16, torch.float32


class Linear:
    """With an activation, against the CPU backend."""

    def __init__(self, device, activation):
        data = ExactData(device)
        x = make_tokens(20, 256, data.generator) / 16
        self.run = partial(gemmsmith.linear, x, data.quantized((72, 256), (128, 128)), activation=activation)
        self._expected = self.run().double()

    def verify(self):
        assert_near(self.run(), self._expected, magnitude=1e-3)


class Fp8Output:
    """The product is exact, so its codes and scales are those of the CPU backend."""

    def __init__(self, device):
        data = ExactData(device)
        self._operands = data.quantized((7, 256), A_BLOCK), data.quantized((203, 256), (128, 128))
        self._expected = self.run()

    def run(self):
        d = torch.zeros(7, 203, dtype=FP8), torch.zeros(7, 7)
        gemmsmith.fp8_gemm_nt(*self._operands, d)
        return d

    def verify(self):
        torch.testing.assert_close(self.run(), self._expected, rtol=0, atol=0)


class ChannelScales(DenseGemm):
    def __init__(self, device, m, n, k):
        super().__init__(device, m, n, k, blocks=(A_BLOCK, (1, k)))


# Every size leaves a partial tile. On the simulator's 8 SMs, a CTA gets several tiles of the first shape, and there
# are so few of the second that K is split. A target with no wgmma is slow to simulate, and gets the third for both.
PERSISTENT = {"m": 300, "n": 840, "k": 416}
SPLIT = {"m": 12, "n": 104, "k": 2080}
SMALL = {"m": 70, "n": 136, "k": 416}

# Each has mainloops and tilings of its own, so it runs by enough plans to use every value of every field.
MAINLOOPS = {
    "fp8": partial(DenseGemm, alpha=2.0, bias=BF16),
    "bf16": partial(DenseGemm, operands=BF16, c="separate"),
    "fp4": partial(DenseGemm, **FP4_WEIGHTS),
    "weight gradient": partial(DenseGemm, recipe=PER_ROW, dtype=FP32, c="in-place"),
}

_DENSE = partial(DenseGemm, **SMALL)
_CONTIGUOUS = partial(ContiguousGemm, sizes=[140, 0, 9], n=136, k=288, alignment=48)
_K_GROUPED = partial(KGroupedGemm, lengths=[200, 0, 77], m=72, n=136)

# Each runs by the planner's choice.
VARIANTS = {
    "fp16 transposed": partial(_DENSE, m=72, operands=FP16, dtype=FP16, form="tn"),
    "e5m2 repacked into odd rows": partial(_DENSE, operands=E5M2, form="nn", layouts={"d": ODD_PITCH}),
    "channel scales": partial(ChannelScales, **SMALL),
    "fp4 with float scales": partial(_DENSE, m=9, **FP4_WEIGHTS | {"scales": "floats"}),
    "fp4 with any scales": partial(_DENSE, m=21, data=partial(PickedWeights, bytes_for=any_bytes), **FP4_WEIGHTS),
    "mxfp4 by mxfp8": partial(_DENSE, operands=(FP4, FP8), blocks=(MX_BLOCK, MX_BLOCK), scales=("words", "bytes")),
    "mxfp8 in e5m2": partial(_DENSE, operands=E5M2, **MXFP8),
    "32x32": partial(_DENSE, m=140, c="separate", layouts={"a_scales": ALIGNED_COLUMNS}, **BLOCKS_32X32),
    "mxfp8 with far scales": partial(_CONTIGUOUS, k=544, data=FarScales, **MXFP8),
    "few rows of mxfp8 by mxfp4": partial(DenseGemm, **SPLIT, data=FarScales, **FORMATS_OF_32["mxfp8 by mxfp4"]),
    "prepacked by e5m2": partial(PackedDense, m=9, n=48, k=192, operands=(E5M2, FP4)),
    "contiguous": _CONTIGUOUS,
    "psum": partial(_CONTIGUOUS, psum=True, operands=BF16),
    "masked": partial(MaskedGemm, counts=[20, 0, 3], capacity=24, n=136, k=288),
    "k-grouped": _K_GROUPED,
    "batch": partial(Einsum, expr="bhr,hdr->bhd", sizes={"b": 9, "h": 3, "r": 136, "d": 72}),
    "summed": partial(Einsum, expr="bmk,bnk->mn", sizes={"b": 5, "m": 72, "n": 40, "k": 136}, dtype=FP32, c="in-place"),
    "symmetric tf32": partial(Syrk, batch=2, m=136, k=72, operands=FP32, dtype=FP32),
    "fp8 output": Fp8Output,
    "gaps": partial(SkipHeadMid, m=5, heads=2, splits=(64, 8, 32), k=272),
    **{name: partial(Linear, activation=name) for name in ("gelu", "gelu_tanh", "silu", "relu", "relu2")},
}

_ANY_SCALES = partial(PickedWeights, bytes_for=any_bytes)
# Each runs by the best plan that has these fields.
PREPACKED = {
    "a split tail wave": (partial(PackedDense, m=300, n=528, k=192, alpha=2.0, bias=BF16), "subtiles=2"),
    "wide tiles": (partial(PackedDense, m=390, n=656, k=192, alpha=2.0, bias=BF16), "tile_m=256 multicast=1"),
    "wide with any scales": (partial(PackedDense, m=70, n=144, k=64, data=_ANY_SCALES, dtype=FP32), "width=256"),
    "wide with c": (partial(PackedDense, m=140, n=144, k=128, c="in-place"), "width=256 multicast=0"),
    "split k with c": (partial(PackedDense, m=21, n=80, k=576, c="separate"), "split_k=3"),
    "any scales": (partial(PackedDense, m=21, n=144, k=192, data=_ANY_SCALES, dtype=FP32), "subtiles=2"),
    "mxfp8 into odd rows": (partial(PackedDense, m=9, n=80, k=320, layouts={"d": ODD_PITCH}, **BY_MXFP8), ""),
    "contiguous": (partial(PackedContiguous, sizes=[140, 0, 9], n=144, k=192, alignment=48, **BY_MXFP8), ""),
    "masked": (partial(PackedMasked, counts=[20, 0, 3] + [0] * 64 + [9], capacity=24, n=144, k=192), ""),
}

_UNPAGED = partial(UnpagedIndexer, starts=[0, 15, 70, 7, 130], ends=[1, 17, 270, 7, 999], keys=300)
_PAGED = partial(PagedIndexer, lengths=[70, 0, 129, 5], columns=200)
INDEXERS = {
    "unpaged": _UNPAGED,
    "paged": partial(_PAGED, heads=32, next_n=2, dtype=BF16),
    "small pages": partial(_PAGED, heads=20, head_size=64, page_size=3),
    "paged fp4": partial(_PAGED, heads=20, head_size=96, fp4=True),
    "unpaged mxfp8": partial(_UNPAGED, heads=20, mxfp8=True),
    "sparse fp4": lambda device: SparseIndexer(_UNPAGED(device, heads=32, fp4=True, dtype=BF16, weights=BF16), 4, 8),
    "paged sparse mxfp8": lambda device: SparseIndexer(
        _PAGED(device, heads=32, mxfp8=True, dtype=BF16, weights=BF16), 4, 16
    ),
}
