"""What the einsums, the symmetric GEMMs and the GEMM with gaps have in common."""

import pytest
import torch

from support.batched import Einsum, SkipHeadMid, Symm, Syrk
from support.data import FP8, RandomData
from support.processes import in_new_process


def pass_right_results(device):
    heads = {"b": 5, "h": 3, "r": 400, "d": 136}
    summed = {"b": 7, "m": 72, "k": 104, "n": 136}
    Einsum(device, "bhr,hdr->bhd", heads, operands=FP8, data=RandomData).verify()
    Einsum(device, "bmk,bnk->mn", summed, dtype=torch.float32, c="in-place", data=RandomData).verify()
    Syrk(device, 3, 328, 200, c="in-place", alpha=0.3, beta=-0.7, data=RandomData).verify()
    Symm(device, None, 136, 200, operands=torch.float32, dtype=torch.float32, data=RandomData).run()
    SkipHeadMid(device, 5, 3, (128, 64, 128), 400, data=RandomData).verify()


@pytest.mark.process
def test_check_mode_passes_right_results(device):
    in_new_process(pass_right_results, device, environment={"GEMMSMITH_CHECK": 2})
