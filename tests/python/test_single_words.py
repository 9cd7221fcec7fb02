"""One packed word for 33 to 128 elements fits blocks of 32 and of 128. No call reads it for the wrong one."""

import pytest
import torch

import gemmsmith
from support import streams
from support.data import each_part
from support.moe import TOLERANCE, Layer
from support.ue8m0 import as_bytes, packed

DOUBT = "one (packed )?word"


def uneven(device, *shape):
    """Each run of 32 columns needs another scale."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    return x * 8.0 ** (torch.arange(shape[-1], device=device) // 32 % 4) / 512


def both_forms(x, block, fp4=False, spare_byte=127):
    data, scales = gemmsmith.quantize(x, (1, block), ue8m0=True, fp4=fp4)
    return (data, scales), (data, packed(scales, spare_byte))


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def einsum(a, b, d, recipe=None):
    gemmsmith.fp8_einsum("mk,nk->mn", a, b, d, recipe=recipe)


def skip_head_mid(a, b, d, **recipe):
    gemmsmith.fp8_gemm_nt_skip_head_mid(a, b, d, (8, 0, 8), **recipe)


def contiguous(a, b, d, **recipe):
    layout = ints(d.device, *[0] * len(d))
    gemmsmith.m_grouped_fp8_gemm_nt_contiguous(a, each_part(b, lambda part: part[None]), d, layout, **recipe)


def masked(a, b, d, **recipe):
    operands = (each_part(pair, lambda part: part[None]) for pair in (a, b))
    gemmsmith.m_grouped_fp8_gemm_nt_masked(*operands, d[None], ints(d.device, len(d)), len(d), **recipe)


def along_k(a, b, d, **recipe):
    k = a[0].shape[1]
    operands = (each_part(pair, torch.t) for pair in (a, b))
    gemmsmith.k_grouped_fp8_gemm_tn_contiguous(*operands, d[None], [k], ints(d.device, k), **recipe)


@pytest.mark.parametrize("call", [gemmsmith.fp8_gemm_nt, einsum, skip_head_mid, contiguous, masked, along_k])
@pytest.mark.parametrize("k", [40, 128])
@pytest.mark.parametrize(("block", "spare_byte", "is_clear"), [(32, 0, False), (128, 127, False), (128, 0, True)])
def test_gemm_needs_a_recipe_unless_the_bytes_are_clear(device, call, k, block, spare_byte, is_clear):
    (a, a_words), (b, b_words) = (both_forms(uneven(device, rows, k), block, spare_byte=spare_byte) for rows in (5, 16))
    expected, d = torch.empty(5, 16, device=device), torch.zeros(5, 16, device=device)
    call(a, b, expected, recipe=(1, 1, block))
    if is_clear:
        call(a_words, b_words, d)
    else:
        with pytest.raises(RuntimeError, match=f"{DOUBT}.*recipe"):
            call(a_words, b_words, d)
        assert not d.any()
        call(a_words, b_words, d, recipe=(1, 1, block))
    assert torch.equal(d, expected)


@pytest.mark.parametrize(("k", "x"), [(32, uneven), (128, lambda device, *shape: torch.ones(shape, device=device))])
def test_no_recipe_is_needed_where_both_blocks_agree(device, k, x):
    a, words = both_forms(x(device, 8, k), 32)
    expected, d = torch.empty(8, 8, device=device), torch.empty(8, 8, device=device)
    gemmsmith.fp8_gemm_nt(a, a, expected, recipe=(1, 1, 32))
    streams.capture(device, lambda: gemmsmith.fp8_gemm_nt(words, words, d))()
    torch.testing.assert_close(d, expected, rtol=2e-3, atol=2e-3 * expected.max().item())


def test_blocks_of_32_along_k_are_not_taken_for_spare_room(device):
    pair = gemmsmith.quantize(uneven(device, 512, 8), (32, 1))
    d = torch.zeros(2, 8, 8, device=device)
    with pytest.raises(RuntimeError, match=r"fits blocks of 32.*recipe"):
        gemmsmith.k_grouped_fp8_gemm_tn_contiguous(pair, pair, d, None, ints(device, 256, 256))


@pytest.mark.parametrize("block", [32, 128])
def test_dequantize_needs_the_block(device, block):
    pair, words = both_forms(uneven(device, 4, 96), block)
    with pytest.raises(RuntimeError, match=f"{DOUBT}.*block"):
        gemmsmith.dequantize(words)
    assert torch.equal(gemmsmith.dequantize(words, (1, block)), gemmsmith.dequantize(pair, (1, block)))


@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("spare_byte", [0, 127])
def test_linear_takes_only_the_block_of_its_format(device, fp4, block, spare_byte):
    x = torch.ones(3, 128, device=device)
    pair, words = both_forms(uneven(device, 16, 128), block, fp4, spare_byte)
    if fp4 == (block == 32):
        exact = x @ gemmsmith.dequantize(pair, (1, block)).T
        assert (gemmsmith.linear(x, words) - exact).norm() < 2e-3 * exact.norm()
    else:
        with pytest.raises(RuntimeError, match=DOUBT):
            gemmsmith.linear(x, words)


@pytest.mark.parametrize("block", [32, 128])
def test_moe_refuses_packed_tokens(device, block):
    layer = Layer.make(device, hidden=128)
    with pytest.raises(RuntimeError, match=f"x's scales are {DOUBT}.*float32"):
        layer.run(x=both_forms(uneven(device, 9, 128), block)[1])


@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("hidden", [128, 256])
@pytest.mark.parametrize(("gate_up_block", "down_block"), [(32, 32), (32, 128), (128, 32), (128, 128)])
def test_moe_holds_weights_to_their_default(device, fp4, hidden, gate_up_block, down_block):
    layer = Layer.make(device, "bf16", hidden=hidden, intermediate=96)
    gate_up, gate_up_words = both_forms(uneven(device, 4, 192, hidden), gate_up_block, fp4)
    down, down_words = both_forms(uneven(device, 4, hidden, 96), down_block, fp4)
    expected = layer.run(w_gate_up=gate_up, w_down=down)
    if down_block == gate_up_block and (hidden > 128 or fp4 == (gate_up_block == 32)):
        result = layer.run(w_gate_up=gate_up_words, w_down=down_words)
    else:
        with pytest.raises(RuntimeError, match=f"{DOUBT}.*float32"):
            layer.run(w_gate_up=gate_up_words, w_down=down_words)
        gate_up, down = ((data, as_bytes(scales) if fp4 else scales) for data, scales in (gate_up, down))
        result = layer.run(w_gate_up=gate_up, w_down=down)
    assert (result - expected).float().norm() <= TOLERANCE * expected.float().norm()
