"""The flags that src/backends/sm90/cubin_patch.cpp sets in a cubin change no bit of a result."""

import hashlib

import pytest
import torch

from gemmsmith._ffi import tools
from support.data import RandomData
from support.dense import DenseGemm
from support.processes import in_new_process

SHAPES = [(128, 2112, 1024), (300, 7168, 1024), (1100, 1480, 400), (2048, 4096, 1024)]
VARIANTS = [{}, {"recipe": (1, 1, 128), "dtype": torch.float32}]  # the second is a weight gradient
SWITCH = "GEMMSMITH_NO_CUBIN_PATCH"


def digests_of_products():
    digests = []
    for options in VARIANTS:
        for shape in SHAPES:
            gemm = DenseGemm(torch.device("cuda"), *shape, data=RandomData, **options)
            gemm.verify()
            digests.append(hashlib.sha256(gemm.d.contiguous().view(torch.uint8).cpu().numpy()).hexdigest())
    return digests


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.process
def test_patched_and_plain_kernels_give_equal_bits(tmp_path):
    def run(folder, switch):
        digests = in_new_process(digests_of_products, environment={"GEMMSMITH_CACHE_DIR": folder, SWITCH: switch})
        return digests, {entry.read_bytes()[:-32] for entry in folder.glob("fp8_gemm_wide*.cubin")}  # less the checksum

    patched_results, patched_cubins = run(tmp_path / "patched", None)
    plain_results, plain_cubins = run(tmp_path / "plain", 1)
    assert patched_results == plain_results
    assert patched_cubins
    if patched_cubins == plain_cubins:
        pytest.skip(f"the cubins of NVRTC {tools.nvrtc_report().version} are not patched")
