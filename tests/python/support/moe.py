"""Expert layers whose first GEMM is exact, and the layer's arithmetic in plain PyTorch."""

import dataclasses
from dataclasses import dataclass

import torch

import gemmsmith
from gemmsmith._ops.moe import local_moe
from support.data import BF16, FP8, each_part
from support.gates import activated

BLOCKS = {"fp8": (128, 128), "fp8 rows": (1, 128), "fp4": (1, 32)}

# Two roundings to BF16 apart. Quantising h in any other way than the reference does is about 0.03.
TOLERANCE = 5e-3
ROW_TOLERANCE = 1e-2  # the same, where a token's slots partly cancel
TIE_MARGIN = 2**-18  # exp is not exact, so a value of h this close to halfway between two FP8 codes may take either


def make_weights(kind, shape, generator):
    values = torch.randint(-2, 3, shape, generator=generator).float()
    if kind == "bf16":
        return (values / 8).to(BF16)
    rows, columns = BLOCKS[kind]
    blocks = (shape[0], -(-shape[1] // rows), -(-shape[2] // columns))
    scales = (1 << torch.randint(3, blocks, generator=generator)) / 16
    if kind != "fp4":
        return values.to(FP8), scales
    codes = torch.tensor([12, 10, 0, 2, 4], dtype=torch.uint8)[values.long() + 2]
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8), scales


def make_tokens(tokens, hidden, generator):
    """Each run of 32 reaches 7 times a power of two, so quantising loses nothing."""
    values = torch.randint(-7, 8, (tokens, hidden), generator=generator)
    values[:, ::32] = 7
    factors = (1 << torch.randint(2, (tokens, -(-hidden // 128)), generator=generator)) / 16
    return (values * factors.repeat_interleave(128, 1)[:, :hidden]).to(BF16)


def interleaved(rows):
    return rows.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3)


def rounded_to_fp8(h, block, ue8m0):
    """The rounded values, and the step from each to its other rounding: 0, unless it lies on a tie."""
    codes, scales = gemmsmith.quantize(h, (1, block), ue8m0=ue8m0)
    scales = scales.repeat_interleave(block, 1)[:, : h.shape[1]]
    below, above = ((h / scales * (1 + margin)).to(FP8).float() for margin in (-TIE_MARGIN, TIE_MARGIN))
    return codes.float() * scales, (below + above - 2 * codes.float()) * scales


@dataclass
class Layer:
    kind: str
    x: torch.Tensor
    w_gate_up: object
    w_down: object
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    @classmethod
    def make(
        cls, device, kind="fp8", tokens=9, top_k=3, experts=4, hidden=256, intermediate=128, numbers=None, has_up=True
    ):
        """Some slots are -1, and some of a token's slots name the same expert."""
        generator = torch.Generator().manual_seed(tokens)
        tensors = (
            make_tokens(tokens, hidden, generator),
            make_weights(kind, (experts, (1 + has_up) * intermediate, hidden), generator),
            make_weights(kind, (experts, hidden, intermediate), generator),
            torch.randint(-1, numbers or experts, (tokens, top_k), generator=generator),
            torch.rand(tokens, top_k, generator=generator),
        )
        return cls(kind, *(each_part(tensor, lambda part: part.to(device)) for tensor in tensors))

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, **changes):
        names = "x", "w_gate_up", "w_down", "topk_idx", "topk_weights"  # PyTorch 2.11 cannot trace vars(self)
        return {name: getattr(self, name) for name in names} | changes

    def run(self, **changes):
        return gemmsmith.moe(**self.arguments(**changes))

    def run_local(self, dtype=BF16, **changes):
        out = torch.full_like(self.x, torch.nan, dtype=dtype)
        local_moe(out, **self.arguments(**changes))
        return out

    def interleaved_gate_up(self):
        if self.kind == "fp8":
            return interleaved(self.w_gate_up[0]), self.w_gate_up[1]
        return each_part(self.w_gate_up, interleaved)

    def expected(self, clamp=torch.inf, block=128, ue8m0=False, gate_up_bias=None, down_bias=None, **gate):
        """In FP32, before the last rounding. With it comes a (token, change to its row) for each tie in h."""
        gate_up, down = (
            (weights if self.kind == "bf16" else gemmsmith.dequantize(weights, BLOCKS[self.kind])).double()
            for weights in (self.w_gate_up, self.w_down)
        )
        slots = self.x.new_zeros(*self.topk_idx.shape, self.x.shape[1], dtype=torch.float32)
        ties = []
        for expert in set(self.topk_idx.flatten().tolist()) & set(range(len(down))):
            chosen = self.topk_idx == expert
            tokens = chosen.nonzero()[:, 0]
            sums = (self.x[tokens].double() @ gate_up[expert].T).to(BF16).float()
            sums = sums if gate_up_bias is None else sums + gate_up_bias[expert]
            weights = self.topk_weights[chosen].float()[:, None]
            h = activated(sums, **{"activation_clamp": clamp} | gate) * weights
            if self.kind == "bf16":
                h = h.to(BF16)
            else:
                h, steps = rounded_to_fp8(h, block, ue8m0)
                rows, columns = steps.nonzero(as_tuple=True)
                changes = steps[rows, columns, None] * down[expert].T[columns].float()
                ties += zip(tokens[rows].tolist(), changes, strict=True)
            slots[chosen] = (h.double() @ down[expert].T).to(BF16).float()
            if down_bias is not None:
                slots[chosen] += weights * down_bias[expert]
        return slots.sum(1), ties

    def check(self, result, **arithmetic):
        expected, ties = self.expected(**arithmetic)
        assert result.shape == expected.shape
        differences = result.float() - expected
        # Each tie goes the way that is nearer to the result. The largest is first, since it would hide the others.
        for token, change in sorted(ties, key=lambda tie: -tie[1].norm()):
            differences[token] = min(differences[token], differences[token] - change, key=torch.norm)
        errors = differences.norm(dim=1)
        assert errors.norm() <= TOLERANCE * expected.norm(), float(errors.norm() / expected.norm())
        is_right = errors <= ROW_TOLERANCE * expected.norm(dim=1)
        assert is_right.all(), f"tokens {(~is_right).nonzero()[:, 0].tolist()} of {len(errors)} are wrong"
