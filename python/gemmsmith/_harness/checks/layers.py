"""Checks of the quantisers and of whole layers."""

from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases
from gemmsmith._harness.cases import ROW_BLOCK, WEIGHT_BLOCK, Operand, RandomData
from gemmsmith._harness.checks.common import FEW_ROWS, GROUPS, Result, as_argument, compare, exact_values, powers_of_two
from gemmsmith._harness.operations import BLOCK
from gemmsmith._harness.shapes import Shape
from gemmsmith._ops.gate_slopes import GPT_OSS, Gate
from gemmsmith._ops.quantize import quantize_in_pytorch

_HIDDEN, _INTERMEDIATE, _TOP_K = 256, 256, 2


class _ExactData:
    """Small integers make gate and up exact, so that a layer and its check quantise the same h."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator).to(self._device)

    def tokens(self, tokens: str) -> Tensor:
        count = 5 if tokens == "few" else 150 if self._device.type == "cpu" else 8000  # enough for a gated epilogue
        x = self.integers(-7, 7, count, _HIDDEN).bfloat16() / 8
        x[:, ::BLOCK] = 7 / 8
        return x

    def weights(self, kind: str, *shape: int) -> Operand:
        values = self.integers(-2, 2, *shape) / 8
        if kind == "bf16":
            return Operand(values.bfloat16(), None, WEIGHT_BLOCK)
        scales = powers_of_two(self._device, *shape[:-2], shape[-2] // BLOCK, shape[-1] // BLOCK)
        return Operand(values.to(torch.float8_e4m3fn), scales, WEIGHT_BLOCK)


def moe(kind: str, tokens: str, device: torch.device, *, is_gpt_oss: bool = False) -> Result:
    data = _ExactData(device)
    x = data.tokens(tokens)
    gate_up, down = (
        data.weights(kind, GROUPS, 2 * _INTERMEDIATE, _HIDDEN),
        data.weights(kind, GROUPS, _HIDDEN, _INTERMEDIATE),
    )
    indices, shares = data.integers(-1, GROUPS - 1, len(x), _TOP_K), data.integers(1, 4, len(x), _TOP_K) / 4
    gate = GPT_OSS if is_gpt_oss else Gate()
    biases = [data.integers(-8, 8, *weight.data.shape[:2]).bfloat16() / 4 * is_gpt_oss for weight in (gate_up, down)]
    options: Any = gate._asdict() | ({"gate_up_bias": biases[0], "down_bias": biases[1]} if is_gpt_oss else {})
    result = gemmsmith.moe(x, as_argument(gate_up), as_argument(down), indices, shares, **options)

    slots = torch.zeros(len(x), _TOP_K, _HIDDEN, dtype=torch.float64, device=device)
    for expert, (first, second) in enumerate(zip(exact_values(gate_up), exact_values(down), strict=True)):
        chosen = indices == expert
        sums = (x[chosen.nonzero()[:, 0]].double() @ first.T).bfloat16().float() + biases[0][expert]
        h = gate.value_and_slopes(sums)[0] * shares[chosen][:, None]
        h = h.bfloat16() if kind == "bf16" else _rounded(h, ROW_BLOCK)
        slots[chosen] = h.double() @ second.T + shares[chosen][:, None] * biases[1][expert]
    return compare(result, slots.sum(1))


def mlp(activation: str, tokens: str, device: torch.device) -> Result:
    data = _ExactData(device)
    x, rows = data.tokens(tokens), _INTERMEDIATE if activation == "relu2" else 2 * _INTERMEDIATE
    gate_up, down = data.weights("fp8", rows, _HIDDEN), data.weights("fp8", _HIDDEN, _INTERMEDIATE)
    residual = data.integers(-8, 8, *x.shape).bfloat16()
    result = gemmsmith.mlp(x, gate_up.pair(), down.pair(), activation=activation, residual=residual)
    h = Gate(activation).value_and_slopes((x.double() @ exact_values(gate_up).T).bfloat16())[0]
    return compare(result, _rounded(h, ROW_BLOCK) @ exact_values(down).T + residual)


def fp8_output(device: torch.device) -> Result:
    data = _ExactData(device)
    a, b = data.tokens("few"), data.weights("bf16", FEW_ROWS.n, _HIDDEN).data
    pair = gemmsmith.quantize(a.new_zeros(len(a), len(b)))
    gemmsmith.bf16_gemm_nt(a, b, pair)
    return compare(gemmsmith.dequantize(pair), _rounded((a.double() @ b.double().T).bfloat16(), ROW_BLOCK))


def quantized_pairs(block: tuple[int, int], device: torch.device) -> Result:
    x = RandomData(device, fp8=False).addend((333, 400)).bfloat16()
    results = [gemmsmith.dequantize(pair, block) for pair in gemmsmith.quantize_with_transpose(x, block)]
    return cases.relative_error(list(zip(results, (_rounded(x, block), _rounded(x.T, block)), strict=True))), 0.0


def swiglu(device: torch.device) -> Result:
    x = RandomData(device, fp8=False).addend((37, 400)).bfloat16()
    gate, up = x.double().chunk(2, 1)
    expected = _rounded(torch.nn.functional.silu(gate) * up, ROW_BLOCK)
    return compare(gemmsmith.dequantize(gemmsmith.swiglu_quantize(x)).bfloat16(), expected)


def linear(shape: Shape, has_residual: bool, device: torch.device) -> Result:
    m, n, k = shape
    data = RandomData(device, fp8=False)
    x, weight = data.addend((m, k)).bfloat16(), data.addend((n, k))
    residual = (data.addend((m, n)) * k**0.5).bfloat16() * has_residual
    result = gemmsmith.linear(x, gemmsmith.quantize(weight, WEIGHT_BLOCK), residual=residual if has_residual else None)
    return compare(result, _rounded(x, ROW_BLOCK) @ _rounded(weight, WEIGHT_BLOCK).T + residual)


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
