"""Checks of the native steps of an expert layer in training, against plain PyTorch. Each takes a device."""

from functools import partial

import torch

from gemmsmith._ops.slots import Slots, sort_slots
from gemmsmith._ops.swiglu_training import empty_forms, quantize_slots, swiglu_backward
from support.data import BF16, FP8

TILE = 128


def random_routing(device, tokens, top_k, experts):
    """Low numbers are popular, expert 1 gets nothing, and some slots name no expert."""
    generator = torch.Generator().manual_seed(tokens)
    topk_idx = (torch.rand(tokens, top_k, generator=generator) ** 3 * (experts + 2)).long().roll(1)
    topk_idx = topk_idx.where(topk_idx != 1, -1)
    return topk_idx.to(device), torch.randn(tokens, top_k, generator=generator).to(device)


def check_sorting(device, tokens, top_k, experts, *, is_mapped=False):
    topk_idx, topk_weights = random_routing(device, tokens, top_k, experts)
    chosen, expert_map = topk_idx.flatten(), None
    if is_mapped:
        expert_map = torch.arange(experts, -1, -1, dtype=torch.int32, device=device)
        chosen = (experts - chosen).where(chosen >= 0, -1)
        topk_idx, topk_weights = topk_idx.int().mT.contiguous().mT, topk_weights.half()
    slots = Slots(*sort_slots(topk_idx, topk_weights, expert_map, experts))

    groups = chosen.where((chosen >= 0) & (chosen < experts), experts)
    order, lengths = groups.argsort(stable=True), groups.bincount(minlength=experts + 1)[:-1]
    assert torch.equal(slots.tokens, order // top_k)
    assert torch.equal(slots.weights, topk_weights.flatten()[order].float())
    assert torch.equal(slots.rows.flatten(), order.argsort().where(groups < experts, -1))
    assert torch.equal(slots.ends, lengths.cumsum(0))
    assert torch.equal(slots.padded_lengths, (lengths + TILE - 1) // TILE * TILE)
    spans = zip((slots.ends - lengths).tolist(), slots.ends.tolist(), strict=True)
    tiles = [[first, min(end - first, TILE)] for start, end in spans for first in range(start, end, TILE)]
    assert slots.tiles.tolist() == tiles + [[0, 0]] * (len(slots.tiles) - len(tiles))


def blocks_of(matrix):
    """FP32 [rows, blocks, 128], with zeros past the rows' ends."""
    return torch.nn.functional.pad(matrix.float(), (0, -matrix.shape[1] % TILE)).unflatten(1, (-1, TILE))


def assert_quantizes(pair, matrix, error):
    """With no `error`, by its bits. Otherwise a value may also be off by that share of its block's largest."""
    data, scales = (part.cpu()[: len(matrix), :size] for part, size in zip(pair, (matrix.shape[1], None), strict=True))
    blocks = blocks_of(matrix.cpu())
    largest = blocks.abs().amax(2, keepdim=True).clamp_min(448 * 2.0**-126)
    scales = scales[:, : blocks.shape[1], None]
    torch.testing.assert_close(scales, largest / 448, rtol=error, atol=0)
    if error:
        assert ((blocks_of(data) * scales - blocks).abs() <= blocks.abs() / 16 + error * largest).all()
    else:
        assert torch.equal(blocks_of(data), (blocks * (1 / scales)).to(FP8).float())


def assert_forms(forms, matrix, slots, error=0):
    plain, transposed = forms
    if plain[0] is not None:
        assert_quantizes(plain, matrix[: slots.ends[-1]], error)
    if transposed[0] is not None:
        pieces = [blocks_of(matrix[first : first + length].T).flatten(1) for first, length in slots.tiles.tolist()]
        assert_quantizes(transposed, torch.cat(pieces, 1), error)


def random_matrix(device, rows, columns, seed):
    """Its rows and its columns differ in size."""
    generator = torch.Generator().manual_seed(seed)
    values, *sizes = (torch.randn(shape, generator=generator) for shape in ((rows, columns), (rows, 1), (columns,)))
    return (values * sizes[0].exp() * sizes[1].exp()).to(device, BF16)


def check_quantizing(device, columns, *, tokens=110, top_k=2, experts=3, of_tokens=True, plain=True, transposed=True):
    slots = Slots(*sort_slots(*random_routing(device, tokens, top_k, experts), None, experts))
    source = random_matrix(device, tokens if of_tokens else top_k * tokens, columns, 0)
    forms = quantize_slots(source, slots, of_tokens=of_tokens, plain=plain, transposed=transposed)
    assert [pair[0] is not None for pair in forms] == [plain, transposed]
    assert_forms(forms, source[slots.tokens] if of_tokens else source, slots)


def check_swiglu(device, columns, clamp=None, *, tokens=110, experts=3):
    slots = Slots(*sort_slots(*random_routing(device, tokens, 2, experts), None, experts))
    gate_up, dh = (random_matrix(device, 2 * tokens, width, width) for width in (2 * columns, columns))
    gate_up = gate_up.clamp(-30, 30)  # far below that, the GPU's sigmoid flushes to zero
    terms = dh.new_zeros((len(dh), -(-columns // TILE)), dtype=torch.float32)
    h_forms = empty_forms(dh, slots, plain=False, transposed=True)
    forms = swiglu_backward(gate_up, dh, slots, clamp, terms, h_forms[1], plain=True, transposed=True)

    leaf, limit = gate_up.double().requires_grad_(), clamp or torch.inf
    gate, up = leaf.chunk(2, 1)
    # A value at the limit passes its gradient. What clamp() does there depends on PyTorch's version.
    gate, up = gate.where(gate <= limit, limit), up.where(up.abs() <= limit, up.detach().sign() * limit)
    h = torch.nn.functional.silu(gate) * up
    weighted = h * slots.weights[:, None]
    weighted.backward(dh.double())
    assert_forms(forms, leaf.grad, slots, 2**-7)  # twice the rounding to BF16
    assert_forms(h_forms, weighted.detach(), slots, 2**-7)
    products = blocks_of(dh * h.detach())[: slots.ends[-1]]
    assert ((terms[: len(products)] - products.sum(2)).abs() <= 1e-5 * products.abs().sum(2)).all()


# Expert 0 has more than one tile. Sizes that are no multiple of 8 take the kernels for strided matrices.
SLOT_CHECKS = {
    "sorting": partial(check_sorting, tokens=700, top_k=3, experts=9),
    "sorting through a map": partial(check_sorting, tokens=40, top_k=2, experts=1100, is_mapped=True),
    "quantising tokens": partial(check_quantizing, columns=136),
    "scattering tokens": partial(check_quantizing, columns=528, tokens=5, top_k=35, transposed=False),
    "quantising odd rows": partial(check_quantizing, columns=21, of_tokens=False),
    "swiglu": partial(check_swiglu, columns=128),
    "clamped swiglu in a partial tile": partial(check_swiglu, columns=24, clamp=1.5),
    "swiglu of odd rows": partial(check_swiglu, columns=13),
}
