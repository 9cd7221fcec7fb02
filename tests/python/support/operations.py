"""One small call of every operation, for the tests that hold for all of them."""

from functools import partial

import pytest
import torch

from support.data import BF16, PER_ROW
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm

_DENSE = partial(DenseGemm, m=72, n=136, k=400)
_CONTIGUOUS = partial(ContiguousGemm, sizes=[70, 0, 9], n=136, k=400)
_MASKED = partial(MaskedGemm, counts=[20, 0, 3], capacity=24, n=136, k=400)
_K_GROUPED = partial(KGroupedGemm, lengths=[200, 0, 77], m=72, n=136)

# Each takes a device, and GuardedCall's `alpha`, `data` and `seed`.
OPERATIONS = {
    **{f"fp8 {form}": partial(_DENSE, form=form) for form in ("nt", "nn", "tn", "tt")},
    **{f"bf16 {form}": partial(_DENSE, form=form, operands=BF16) for form in ("nt", "nn", "tn", "tt")},
    "fp8 split along k": partial(DenseGemm, m=8, n=128, k=4096),
    "bf16 split along k": partial(DenseGemm, m=8, n=128, k=4096, operands=BF16),
    "weight gradient": partial(_DENSE, recipe=PER_ROW, dtype=torch.float32),
    "fp8 contiguous nt": _CONTIGUOUS,
    "fp8 contiguous nn": partial(_CONTIGUOUS, form="nn"),
    "fp8 psum": partial(_CONTIGUOUS, psum=True),
    "bf16 contiguous nt": partial(_CONTIGUOUS, operands=BF16),
    "bf16 contiguous nn": partial(_CONTIGUOUS, operands=BF16, form="nn"),
    "bf16 psum": partial(_CONTIGUOUS, operands=BF16, psum=True),
    "fp8 masked": _MASKED,
    "bf16 masked": partial(_MASKED, operands=BF16),
    "fp8 k-grouped nt": partial(_K_GROUPED, form="nt"),
    "fp8 k-grouped nt, aligned": partial(_K_GROUPED, form="nt", lengths=[256, 0, 128]),
    "fp8 k-grouped tn": _K_GROUPED,
    "bf16 k-grouped": partial(_K_GROUPED, operands=BF16),
    "bf16 k-grouped psum": partial(_K_GROUPED, operands=BF16, psum=True, ks_cpu=False),
}

every_operation = pytest.mark.parametrize("make", OPERATIONS.values(), ids=OPERATIONS)
