"""Trains a small mixture-of-experts transformer twice, in BF16 and in FP8, and plots both loss curves.

python examples/train.py                         # on a GPU; needs matplotlib, and no network
python examples/train.py --steps 20 --batch 4    # small enough for a CPU

Both runs start from the same weights and see the same batches. As in DeepSeek-V3, the attention's projections and the
experts are in FP8, while the embedding, the router and the head are not, and the optimiser's weights are FP32.
"""

# Parts of PyTorch have no types.
# mypy: allow-untyped-calls

import argparse
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import gemmsmith

TEXT = "".join(topics.values()).encode()  # prose that every machine has: Python's manual
SYMBOLS = 256
CONTEXT = 128
WIDTH = 256
HEADS = 4
LAYERS = 3
EXPERTS = 8
EXPERT_WIDTH = 256
TOP_K = 2
BALANCE_WEIGHT = 0.01
LEARNING_RATE = 3e-3
TOLERANCE = 0.02


class Bf16Experts(nn.Module):
    """What `gemmsmith.nn.Experts` computes, in plain PyTorch."""

    def __init__(self, gate_up: nn.Parameter, down: nn.Parameter) -> None:
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            tokens, slots = torch.where(choices == expert)
            gate, up = functional.linear(x[tokens], gate_up).chunk(2, -1)
            outputs = functional.linear(functional.silu(gate) * up, down)
            result = result.index_add(0, tokens, outputs * weights[tokens, slots, None])
        return result


class Mixture(nn.Module):
    def __init__(self, fp8: bool) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        gate_up = nn.Parameter(0.02 * torch.randn(EXPERTS, 2 * EXPERT_WIDTH, WIDTH))
        down = nn.Parameter(0.02 * torch.randn(EXPERTS, WIDTH, EXPERT_WIDTH))
        self.experts = (gemmsmith.nn.Experts if fp8 else Bf16Experts)(gate_up, down)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result for tokens [T, WIDTH], and a loss that is least when the experts are equally busy."""
        probabilities = self.router(x).float().softmax(-1)
        weights, choices = probabilities.topk(TOP_K)
        shares = functional.one_hot(choices.flatten(), EXPERTS).float().mean(0)
        return self.experts(x, choices, weights), EXPERTS * (shares * probabilities.mean(0)).sum()


class Block(nn.Module):
    def __init__(self, fp8: bool) -> None:
        super().__init__()
        linear = gemmsmith.nn.Linear if fp8 else nn.Linear
        self.attention_norm = nn.RMSNorm(WIDTH)
        self.query_key_value = linear(WIDTH, 3 * WIDTH, bias=False)
        self.projection = linear(WIDTH, WIDTH, bias=False)
        self.mixture_norm = nn.RMSNorm(WIDTH)
        self.mixture = Mixture(fp8)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        mixed, imbalance = self.mixture(self.mixture_norm(x).flatten(0, 1))
        return x + mixed.view_as(x), imbalance


class Transformer(nn.Module):
    def __init__(self, fp8: bool) -> None:
        super().__init__()
        self.symbols = nn.Parameter(0.1 * torch.randn(SYMBOLS, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block(fp8) for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, SYMBOLS, bias=False)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each byte of [batch, CONTEXT + 1] from those before it, and the experts' imbalance."""
        x = functional.embedding(text[:, :-1], self.symbols) + self.positions
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        loss = functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), text[:, 1:].flatten())
        return loss, torch.stack(imbalances).mean()


def train(fp8: bool, steps: int, batch: int, seed: int, device: torch.device) -> list[float]:
    torch.manual_seed(seed)
    model = Transformer(fp8).to(device)
    if fp8:
        gemmsmith.nn.cache_quantized_weights(model)  # only the optimiser's step then quantises weights
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    passages = torch.tensor(list(TEXT), device=device).unfold(0, CONTEXT + 1, 1)
    losses = []
    for starts in torch.randint(len(passages), (steps, batch)).to(device):
        with torch.autocast(device.type, torch.bfloat16):
            loss, imbalance = model(passages[starts])
        optimizer.zero_grad()
        (loss + BALANCE_WEIGHT * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Training loss (nats a byte)")
    for name, losses in curves.items():
        axes.plot(losses, label=name, linewidth=1, alpha=0.8)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=64, help=f"passages of {CONTEXT} bytes in a step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("losses.png"), help="the picture to write")
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1.")
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot is {options.plot}. Name a .png, .svg or .pdf file in a folder that exists.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"Training on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}")

    curves, ends = {}, {}
    last_steps = math.ceil(options.steps / 10)
    for name in ("BF16", "FP8"):
        curves[name] = train(name == "FP8", options.steps, options.batch, options.seed, device)
        ends[name] = statistics.mean(curves[name][-last_steps:])
        print(f"{name:4}  loss {curves[name][0]:.4f} at first, and {ends[name]:.4f} over the last {last_steps} steps")
    plot(curves, options.plot)
    gap = ends["FP8"] / ends["BF16"] - 1
    print(f"FP8 ends {gap:+.2%} from BF16. The curves are in {options.plot}.")
    if not abs(gap) <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
