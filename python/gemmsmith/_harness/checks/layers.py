"""Checks of the quantisers and of whole layers."""

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases
from gemmsmith._harness.cases import ROW_BLOCK, WEIGHT_BLOCK, Operand, RandomData
from gemmsmith._harness.checks.common import FEW_ROWS, GROUPS, Result, as_argument, compare, exact_values, powers_of_two
from gemmsmith._harness.operations import BLOCK
from gemmsmith._ops.quantize import quantize_in_pytorch


def moe(kind: str, tokens: str, device: torch.device) -> Result:
    """Small integers make gate and up exact, so that the layer and this function quantise the same h."""
    hidden, intermediate, top_k = 256, 256, 2
    count = 5 if tokens == "few" else 150 if device.type == "cpu" else 8000  # enough for SwiGLU as an epilogue
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator).to(device)

    def weights(n: int, k: int) -> Operand:
        values = integers(-2, 2, GROUPS, n, k) / 8
        if kind == "bf16":
            return Operand(values.bfloat16(), None, WEIGHT_BLOCK)
        scales = powers_of_two(device, GROUPS, n // BLOCK, k // BLOCK)
        return Operand(values.to(torch.float8_e4m3fn), scales, WEIGHT_BLOCK)

    x = integers(-7, 7, count, hidden).bfloat16() / 8
    x[:, ::BLOCK] = 7 / 8
    gate_up, down = weights(2 * intermediate, hidden), weights(hidden, intermediate)
    indices, shares = integers(-1, GROUPS - 1, count, top_k), integers(1, 4, count, top_k) / 4
    result = gemmsmith.moe(x, as_argument(gate_up), as_argument(down), indices, shares)

    slots = torch.zeros(count, top_k, hidden, dtype=torch.float64, device=device)
    for expert, (first, second) in enumerate(zip(exact_values(gate_up), exact_values(down), strict=True)):
        chosen = indices == expert
        gate, up = (x[chosen.nonzero()[:, 0]].double() @ first.T).bfloat16().float().chunk(2, 1)
        h = torch.nn.functional.silu(gate) * up * shares[chosen][:, None]
        h = h.bfloat16() if kind == "bf16" else gemmsmith.dequantize(gemmsmith.quantize(h))
        slots[chosen] = h.double() @ second.T
    return compare(result, slots.sum(1))


def quantized_pairs(block: tuple[int, int], device: torch.device) -> Result:
    x = RandomData(device, fp8=False).addend((333, 400)).bfloat16()
    results = [gemmsmith.dequantize(pair, block) for pair in gemmsmith.quantize_with_transpose(x, block)]
    return cases.relative_error(list(zip(results, (_rounded(x, block), _rounded(x.T, block)), strict=True))), 0.0


def swiglu(device: torch.device) -> Result:
    x = RandomData(device, fp8=False).addend((37, 400)).bfloat16()
    gate, up = x.double().chunk(2, 1)
    expected = _rounded(torch.nn.functional.silu(gate) * up, ROW_BLOCK)
    return compare(gemmsmith.dequantize(gemmsmith.swiglu_quantize(x)).bfloat16(), expected)


def linear(device: torch.device) -> Result:
    m, n, k = FEW_ROWS
    data = RandomData(device, fp8=False)
    x, weight = data.addend((m, k)).bfloat16(), data.addend((n, k))
    result = gemmsmith.linear(x, gemmsmith.quantize(weight, WEIGHT_BLOCK))
    return compare(result, _rounded(x, ROW_BLOCK) @ _rounded(weight, WEIGHT_BLOCK).T)


def grouped_mm(device: torch.device) -> Result:
    lengths, n, k = [131, 0, 70], 136, 200
    data = RandomData(device, fp8=False)
    a, gradient = (data.addend((sum(lengths), columns)).bfloat16() for columns in (k, n))
    b_t = data.addend((len(lengths), k, n)).bfloat16()
    offs = torch.tensor(lengths, device=device).cumsum(0, dtype=torch.int32)
    result = gemmsmith.grouped_mm(a.requires_grad_(), b_t.requires_grad_(), offs)
    results = (result.detach(), *torch.autograd.grad(result, (a, b_t), gradient))

    groups = list(zip(a.split(lengths), _rounded(b_t, WEIGHT_BLOCK), gradient.split(lengths), strict=True))
    expected = (
        torch.cat([_rounded(x, ROW_BLOCK) @ weight for x, weight, _ in groups]),
        torch.cat([_rounded(dy, ROW_BLOCK) @ weight.T for _, weight, dy in groups]),
        torch.stack([_rounded(x.T, ROW_BLOCK) @ _rounded(dy.T, ROW_BLOCK).T for x, _, dy in groups]),
    )
    return max(map(compare, results, expected))


def _rounded(x: Tensor, block: tuple[int, int]) -> Tensor:
    """The values that PyTorch's own arithmetic quantises `x` to."""
    return gemmsmith.dequantize(quantize_in_pytorch(x, block, False), block).double()
