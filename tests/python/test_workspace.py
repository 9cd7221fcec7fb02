"""A workspace is taken only for what the GPU cannot address, and then from PyTorch."""

import gc

import pytest
import torch

import gemmsmith
from support import memory
from support.dense import BOTH_FAMILIES, DenseGemm, shape_id


def scratch_bytes(gemm):
    before = gemmsmith.stats()["scratch_bytes"]
    gemm.run()
    return gemmsmith.stats()["scratch_bytes"] - before


@pytest.mark.parametrize("shape", [*BOTH_FAMILIES, (16, 256, 7168)], ids=shape_id)
@pytest.mark.parametrize("layout", [memory.ROW_MAJOR, memory.PADDED], ids=repr)
def test_aligned_inputs_need_none(device, shape, layout):
    gemm = DenseGemm(device, *shape, layouts={"a": layout, "b": layout, "d": layout, "a_scales": memory.SPREAD})
    assert scratch_bytes(gemm) == 0
    gemm.check()


@pytest.mark.gpu
def test_it_comes_from_pytorch_and_goes_back():
    gemm = DenseGemm(torch.device("cuda"), 300, 2048, 200)
    gc.collect()  # or an earlier test's tensors may be freed meanwhile
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()

    requested = scratch_bytes(gemm)

    assert torch.cuda.max_memory_allocated() - held >= requested > 0
    assert torch.cuda.memory_allocated() == held
    gemm.check()
