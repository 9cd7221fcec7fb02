"""Every code of each format comes through the GEMMs exactly, whatever its scale.

The other operand has a single 1 in each row, so each element of the result is one value of the operand under test.
"""

import functools

import pytest
import torch

import gemmsmith
from support.data import FP8
from support.published import E8M0, WHOLE

K = 256
RUN = 256  # rows that have one kind of scales. In each column they hold every code
# UE8M0 bytes for the even and the odd blocks along K: usual, 2^40 apart, the least beside a usual one, and NaN.
KINDS = torch.tensor([[125, 128], [107, 147], [0, 127], [127, 255]])
N = RUN * len(KINDS)
FEW_COLUMNS = [0, 31, 32, 77, 127, 128, 200, 255]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_floats(exponents):
    return exponents.view(E8M0).float()


def as_words(exponents):
    return gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor(exponents)


# The element, the block, how the scales are stored, and the other operand's block along K.
FORMATS = {
    "128x128": (FP8, (128, 128), as_floats, 128),
    "128x128 in UE8M0": (FP8, (128, 128), torch.clone, 128),
    "E5M2": (torch.float8_e5m2, (128, 128), as_floats, 128),
    "1x128": (FP8, (1, 128), as_floats, 128),
    "32x32": (FP8, (32, 32), as_floats, 32),
    "32x32 in UE8M0": (FP8, (32, 32), torch.clone, 32),
    "MXFP8": (FP8, (1, 32), torch.clone, 32),
    "MXFP8 in words": (FP8, (1, 32), as_words, 128),
    "MXFP4": (torch.uint8, (1, 32), torch.clone, 128),
    "MXFP4 by MXFP8": (torch.uint8, (1, 32), as_words, 32),
    "packed MXFP4": (torch.uint8, (1, 32), torch.clone, 128),
    "packed MXFP4 by MXFP8": (torch.uint8, (1, 32), torch.clone, 32),
    "per channel": (FP8, (1, K), as_floats, K),
    "per tensor": (FP8, (WHOLE, K), as_floats, K),
}


@functools.cache
def every_code(name):
    """Two matrices of data, their scales, and their values. The second has its kinds of scales in reverse order."""
    dtype, (height, width), spell, _ = FORMATS[name]
    rows, columns = torch.arange(N)[:, None], torch.arange(K)
    codes = ((rows + 29 * columns) % (16 if dtype == torch.uint8 else 256)).to(torch.uint8)
    if dtype == torch.uint8:
        data, values = codes[:, 0::2] | codes[:, 1::2] << 4, E2M1[codes.long()]
    else:  # a code that is not finite would hide the rest of its row
        data = codes.where(codes.view(dtype).float().isfinite(), 0)
        values = data.view(dtype).float()

    first_rows, blocks = torch.arange(0, N, height)[:, None], torch.arange(K // width)
    kinds = torch.stack([first_rows // RUN, len(KINDS) - 1 - first_rows // RUN])
    if height == WHOLE:
        kinds = torch.tensor([1, 2]).view(2, 1, 1)
    exponents = KINDS[kinds, (blocks + first_rows // height) % 2].to(torch.uint8)
    factors = as_floats(exponents)[:, rows[:, 0] // height][..., columns // width]
    exact = (values * factors).where(factors.isfinite().all(-1, keepdim=True), torch.nan)  # 0 times NaN is NaN
    pair = torch.stack([data, data]).view(dtype), spell(exponents)
    return gemmsmith.pack_weight(pair) if name.startswith("packed") else pair, exact


def pickers(columns, width):
    """For two groups, the operand whose rows have a 1 in these columns."""
    data = torch.eye(K)[columns].expand(2, -1, -1).to(FP8).contiguous()
    return data, torch.ones(2, len(columns), K // width)


def dense(a, b, d, **recipes):
    for group in range(2):
        gemmsmith.fp8_gemm_nt([part[group] for part in a], [part[group] for part in b], d[group], **recipes)


def contiguous(a, b, d, **recipes):
    rows = d.shape[1]
    layout = torch.arange(2, dtype=torch.int32, device=d.device).repeat_interleave(rows)
    a = [part.flatten(0, 1) for part in a]
    gemmsmith.set_mk_alignment_for_contiguous_layout(min(rows, 128))
    gemmsmith.m_grouped_fp8_gemm_nt_contiguous(a, b, d.flatten(0, 1), layout, **recipes)


def masked(a, b, d, **recipes):
    counts = torch.full((2,), d.shape[1], dtype=torch.int32, device=d.device)
    gemmsmith.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, d.shape[1], **recipes)


def on(device, pair):
    return [part.to(device) for part in pair]


def assert_exact(result, exact):
    torch.testing.assert_close(result.cpu(), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("columns", [FEW_COLUMNS, list(range(K))], ids=["few rows", "many rows"])
@pytest.mark.parametrize("gemm", [dense, contiguous, masked])
@pytest.mark.parametrize("name", FORMATS)
def test_a_weight(device, name, gemm, columns):
    _, (height, width), _, other_width = FORMATS[name]
    weight, exact = every_code(name)
    d = torch.empty(2, len(columns), N, device=device)
    recipes = {"recipe_a": (1, other_width), "recipe_b": (min(height, N), width)}
    gemm(on(device, pickers(columns, other_width)), on(device, weight), d, **recipes)
    assert_exact(d, exact[..., columns].mT)


@pytest.mark.parametrize("rows", [slice(0, N, N // 8 - 1), slice(None)], ids=["few rows", "many rows"])
@pytest.mark.parametrize("name", ["1x128", "MXFP8", "MXFP4", "per channel"])
def test_activations(device, name, rows):
    width = FORMATS[name][1][1]
    pair, exact = every_code(name)
    a, d = [part[:, rows].contiguous() for part in pair], torch.empty(exact[:, rows].shape, device=device)
    dense(on(device, a), on(device, pickers(range(K), width)), d, recipe=(1, 1, width))
    assert_exact(d, exact[:, rows])


@pytest.mark.parametrize("columns", [FEW_COLUMNS, list(range(K))], ids=["few rows", "many rows"])
@pytest.mark.parametrize("name", [name for name in FORMATS if "by MXFP8" not in name])
def test_the_weight_of_linear(device, name, columns):
    """448 is quantised to itself, with a scale of 1. The tiny scales of the blocks of zeros must not matter."""
    weight, exact = every_code(name)
    x = 448 * torch.eye(K, device=device)[columns]
    for group in range(2):
        result = gemmsmith.linear(x, [part[group] for part in on(device, weight)])
        assert_exact(result, 448 * exact[group][:, columns].T)
