"""What must hold on every GPU generation. `make test-portable` runs the whole suite in the older ones' forms."""

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tools, tuning
from support.batched import Einsum
from support.data import E5M2, FP8, RandomData
from support.dense import DenseGemm
from support.operations import OPERATIONS
from support.processes import in_new_process

K = 128


def with_each_kernel(device, call, verify):
    """Verifies the call, on a GPU once with each kernel that could be planned for it."""
    if device.type == "cpu":
        verify()
        return
    plans = tuning.candidates(call)
    tuning.compile_all(plans)
    for plan in {plan.kernel.text: plan for plan in plans}.values():
        with tuning.forced(plan.fields):
            try:
                verify()
            except AssertionError as failure:
                raise AssertionError(f"{plan.kernel_name} with {plan.fields}") from failure


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("dtype", [FP8, E5M2], ids=str)
def test_every_fp8_code_is_multiplied_exactly(device, dtype, side):
    """Each row holds one code among zeros. Over the rows, every code takes every place in a word."""
    rows = torch.arange(1024)
    codes = torch.zeros(1024, K, dtype=torch.uint8)
    codes[rows, (rows + rows // 256) % K] = (rows % 256).to(torch.uint8)
    expected = codes.view(dtype).float().sum(1, keepdim=True).expand(1024, 16)
    assert expected.isnan().any()
    ones = torch.ones(16, K).to(FP8).to(device)
    a, b = (codes.view(dtype).to(device), ones)[:: 1 if side == "a" else -1]
    d = torch.empty(len(a), len(b), device=device)
    a, b = (a, torch.ones(len(a), 1, device=device)), (b, torch.ones(-(-len(b) // 128), 1, device=device))

    def call():
        gemmsmith.fp8_gemm_nt(a, b, d.zero_())

    def verify():
        call()
        torch.testing.assert_close(d.cpu() if side == "a" else d.cpu().T, expected, rtol=0, atol=0, equal_nan=True)

    with_each_kernel(device, call, verify)


@pytest.mark.parametrize("k", [100, 384, 1050])
def test_one_sm_takes_tile_after_tile(device, k):
    """A tile's first copies overlap the previous epilogue. K ends in the first stage, with a stage, or in a vector."""
    gemmsmith.set_num_sms(1)
    gemm = DenseGemm(device, m=140, n=264, k=k)
    with_each_kernel(device, gemm.run, gemm.verify)


class ThreeQuarterScales(RandomData):
    """Small integers, with scales that rounding to a power of two would change by a quarter or more."""

    def quantized(self, shape, block, dtype=FP8):
        _, scales = super().quantized(shape, block, dtype)
        return self.values(shape, torch.float32).round().to(dtype), 0.75 * 2 ** (scales > scales.median()).float()


@pytest.mark.parametrize("rows", [4, 200])
def test_einsum_applies_scales_that_are_not_powers_of_two_exactly(device, rows):
    sizes = {"b": rows, "h": 3, "r": 384, "d": 256}
    einsum = Einsum(device, "bhr,hdr->bhd", sizes, operands=FP8, dtype=torch.float32, data=ThreeQuarterScales)
    einsum.run()
    assert torch.equal(einsum.d.double(), einsum.expected())


def run_every_operation():
    for make in OPERATIONS.values():
        make(torch.device("cuda")).verify()
    gemm = OPERATIONS["fp8 nt"](torch.device("cuda"))
    return tools.gpus()[0].backend, tuning.candidates(gemm.run)[0].kernel_name


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.process
@pytest.mark.parametrize("backend", ["portable-sm80", "portable-sm89"])
def test_hopper_stands_in_for_older_generations(backend):
    environment = {"GEMMSMITH_BACKEND": backend, "GEMMSMITH_SHARED_MEMORY_KB": 99}
    chosen, kernel = in_new_process(run_every_operation, environment=environment)
    assert chosen == backend
    assert "portable" in kernel
