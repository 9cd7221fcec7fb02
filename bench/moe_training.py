"""Times an expert layer's forward and backward passes against BF16 on `torch._grouped_mm`, and counts what each keeps.

python bench/moe_training.py                                            # on a GPU
python bench/moe_training.py --layer 4 128 128 --tokens 32 --top-k 2    # small enough for a CPU

Every layer is compiled. All but the frozen one compute the gradients of tokens, routing weights and both weights.
"Kept" is what autograd saves for the backward pass, with the tokens and without the weights. A cached layer quantises
its weights in the optimiser's step, which is not timed; "trainable" quantises them in both passes.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gemmsmith import nn
from gemmsmith._harness.timing import Stopwatch, median_times, record_graph

LAYERS = ([128, 2048, 768], [32, 7168, 2048])  # experts, hidden size and intermediate size
TOLERANCE = 0.1  # of a gradient against BF16's. FP8 gives about 0.06


class Bf16Experts(Module):
    """Sorts the slots by expert, and weights each one's result, as transformers does."""

    def __init__(self, gate_up: Parameter, down: Parameter) -> None:
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        experts, order = topk_idx.flatten().sort()
        offs = torch.searchsorted(experts, torch.arange(len(self.down), device=x.device), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // topk_idx.shape[1]], self.gate_up.mT, offs).chunk(2, -1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, self.down.mT, offs)
        places = order.scatter(0, order, torch.arange(len(order), device=x.device))
        weighted: Tensor = rows[places].unflatten(0, topk_idx.shape) * topk_weights[..., None]
        return weighted.sum(1).to(x.dtype)


def contenders(experts: int, hidden: int, intermediate: int, device: torch.device) -> dict[str, Module]:
    shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    values = [torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[2] ** 0.5 for shape in shapes]

    def made(kind: Any) -> Any:
        return kind(*(Parameter(weight) for weight in values))

    return {
        "BF16": made(Bf16Experts),
        "trainable": made(nn.Experts),
        "cached": nn.cache_quantized_weights(made(nn.Experts)),
        "frozen": made(nn.Experts).freeze(),
    }


def addresses(tensors: Iterable[Any]) -> set[int]:
    """Of their storages. Compiled code saves the tensors inside a subclass."""
    parts = [
        [tensor]
        if type(tensor) in (Tensor, Parameter)
        else [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        for tensor in tensors
    ]
    return {part.untyped_storage().data_ptr() for each in parts for part in each}


def kept_bytes(layer: Module, forward: Callable[[], Tensor]) -> int:
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    weights = addresses([*layer.parameters(), *layer.buffers()])
    storages = [tensor.untyped_storage() for tensor in saved if not addresses([tensor]) & weights]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def gradients(forward: Callable[[], Tensor], inputs: list[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(forward(), inputs, gradient)


def stopwatch(step: Callable[[], object], device: torch.device) -> Stopwatch:
    def on_host() -> float:
        began = time.perf_counter()
        step()
        return (time.perf_counter() - began) * 1e6

    return record_graph([step], device) if device.type == "cuda" else on_host


def compare(sizes: list[int], tokens: int, top_k: int, skew: float, device: torch.device) -> None:
    torch.compiler.reset()
    experts, hidden, intermediate = sizes
    x, gradient = torch.randn(2, tokens, hidden, dtype=torch.bfloat16, device=device)
    bias = -skew * torch.arange(1, experts + 1, device=device).log()
    topk_weights, topk_idx = (torch.randn(tokens, experts, device=device) + bias).softmax(-1).topk(top_k)
    layers, kept, steps = contenders(experts, hidden, intermediate, device), {}, {}
    for name, layer in layers.items():
        inputs = [x.clone().requires_grad_(), topk_weights.clone().requires_grad_()]
        compiled = torch.compile(layer, fullgraph=True, dynamic=False)
        forward = functools.partial(compiled, inputs[0], topk_idx, inputs[1])
        steps[name] = functools.partial(gradients, forward, [*inputs, *layer.parameters()], gradient)
        for ours, exact in zip(steps[name](), steps["BF16"](), strict=False):
            if not (error := float((ours - exact).norm(dtype=torch.float32) / exact.norm())) < TOLERANCE:
                raise SystemExit(f"A gradient of the {name} layer is {error:.3f} from BF16's.")
        kept[name] = kept_bytes(layer, forward)
    times = median_times({name: stopwatch(step, device) for name, step in steps.items()})

    print(f"\n{experts} experts of {hidden} x {intermediate}, {tokens} tokens, top {top_k}")
    print("layer             us   speed  MiB kept  of BF16's")
    for name, taken in times.items():
        share = kept[name] / kept["BF16"]
        print(f"{name:10} {taken:9.0f} {times['BF16'] / taken:7.2f} {kept[name] / 2**20:9.2f} {share:10.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", type=int, nargs=3, action="append", metavar=("EXPERTS", "HIDDEN", "INTERMEDIATE"))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--skew", type=float, default=0, help="lowers the i-th expert's logit by SKEW * log(i)")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if not has_gpu and not options.layer:
        parser.error("the default layers need a GPU. Give a small one with --layer.")
    print(torch.cuda.get_device_name() if has_gpu else "The CPU, whose times say nothing about a GPU's")
    torch.manual_seed(0)
    for sizes in options.layer or LAYERS:
        compare(sizes, options.tokens, options.top_k, options.skew, torch.device("cuda" if has_gpu else "cpu"))


if __name__ == "__main__":
    main()
