"""FP8 operands with scales for any block, even a whole dimension, and their values in FP64."""

import torch

from gemmsmith._ffi import tuning
from support.recipe import rounded

_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-20}


def make_operand(device, shape, block, seed=0):
    """The pair on `device`, and its FP64 values on the CPU. Neighbouring scales differ widely, and BF16 holds them."""
    generator = torch.Generator().manual_seed(seed)
    *leading, rows, k = shape
    data = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(*leading, -(-rows // block[0]), -(-k // block[1]), generator=generator)
    scales = (2 ** (4 * scales - 4)).bfloat16().float()
    return _with_values(device, data, scales, block)


def make_exact_operand(device, shape, block, seed=0):
    """The same with small integers and powers of two, whose sums even the FP8 tensor cores keep exactly."""
    (data, scales), _ = make_operand("cpu", shape, block, seed)
    data, scales = data.float().round().clamp(-2, 2), scales.log2().round().exp2()
    return _with_values(device, data.to(torch.float8_e4m3fn), scales, block)


def _with_values(device, data, scales, block):
    rows, k = data.shape[-2:]
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :k]
    return (data.to(device), scales.to(device)), data.double() * spread.double()


def make_floats(device, *shape, dtype=torch.bfloat16, seed=2):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def linear_in_fp64(x, weight_values, bias=None):
    return rounded(x, (1, 128)) @ weight_values.T + (0 if bias is None else bias.detach().cpu().double())


def assert_near(result, expected, magnitude=None):
    """Allows for the output's rounding, and for tensor cores' short sums in terms of the given typical magnitude."""
    expected = expected.to(result.device)  # on the CPU, comparing every plan's result takes minutes
    magnitude = expected.square().mean().sqrt().item() if magnitude is None else magnitude
    tolerances = {"rtol": _ROUNDING[result.dtype], "atol": 4e-3 * magnitude}
    torch.testing.assert_close(result.detach().double(), expected, **tolerances)


def check_every_plan(run, check):
    plans = tuning.candidates(run)
    assert plans
    tuning.compile_all(plans)
    for plan in plans:
        with tuning.forced(plan.fields):
            try:
                check(run())
            except AssertionError as failure:
                raise AssertionError(f"with {plan.fields}") from failure
