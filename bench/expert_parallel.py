"""Times what one NCCL rank and Mega MoE cost over plain `moe`, on the same tokens and routing.

One rank sends only to itself, so this is the cost of packing, copying and adding, with no link involved. Counting
cannot be captured: it is timed eagerly, from the host, beside an eager `moe`.
"""

import functools
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as distributed

import gemmsmith
from gemmsmith._harness import timing
from gemmsmith.plugins import DROPIN_FOLDER

sys.path.insert(0, str(DROPIN_FOLDER))
import deep_gemm

EXPERTS = 32
HIDDEN = 7168
INTERMEDIATE = 2048
TOPK = 8
TOKENS = [16, 256, 4096]
CALLS = 2  # in a graph. The weights are far larger than L2, so they need no rotating copies
EAGER_CALLS = 10
WEIGHT_SHAPES = [(2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]


def for_every_expert(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.new_empty_strided((EXPERTS, *matrix.shape), (matrix.numel(), *matrix.stride())).copy_(matrix)


def random_weights(block: tuple[int, int], **options: bool) -> list[tuple[torch.Tensor, ...]]:
    pairs = [gemmsmith.quantize(torch.randn(shape, device="cuda") / 64, block, **options) for shape in WEIGHT_SHAPES]
    return [tuple(map(for_every_expert, pair)) for pair in pairs]


def time_eagerly(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(EAGER_CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / EAGER_CALLS


class Layers:
    def __init__(self) -> None:
        self.fp8 = random_weights((128, 128))
        self.fp4 = random_weights((1, 32), ue8m0=True, fp4=True, packed_scales=True)
        self.mega_fp8 = deep_gemm.transform_weights_for_mega_moe_sm90(*self.fp8)
        self.mega_fp4 = deep_gemm.transform_weights_for_mega_moe(*self.fp4)

    def stopwatches(self, tokens: int) -> dict[str, timing.Stopwatch]:
        group = distributed.group.WORLD
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        y = torch.empty_like(x)
        routing = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK)[::-1]
        hopper, mx = (
            deep_gemm.get_symm_buffer_for_mega_moe(group, EXPERTS, tokens, TOPK, HIDDEN, INTERMEDIATE) for _ in range(2)
        )
        mx_x = deep_gemm.per_token_cast_to_fp8(x, True, 32, True)
        for view, values in zip((mx.x, mx.x_sf, mx.topk_idx, mx.topk_weights), (*mx_x, *routing), strict=True):
            view[:tokens] = values

        def hopper_form() -> None:
            views = hopper.x, hopper.x_sf, hopper.topk_idx, hopper.topk_weights
            deep_gemm.mega_moe_pre_dispatch_sm90(x, *routing, *views, tokens, 128, 1.0)
            deep_gemm.fp8_mega_moe(y, *self.mega_fp8, hopper)

        plain = functools.partial(gemmsmith.moe, x, *self.fp8, *routing, out=y)
        counted = functools.partial(plain, group=group)
        self.calls = {  # kept, since the graphs use their tensors
            "moe": plain,
            "padded": functools.partial(counted, max_tokens_per_rank=tokens),
            "fp8_mega_moe": hopper_form,
            "moe, MXFP4": functools.partial(gemmsmith.moe, mx_x, *self.fp4, *routing, out=y),
            "fp8_fp4_mega_moe": functools.partial(deep_gemm.fp8_fp4_mega_moe, y, *self.mega_fp4, mx),
        }
        counted()
        return {name: timing.record_graph([call] * CALLS, x.device) for name, call in self.calls.items()} | {
            "moe, eager": functools.partial(time_eagerly, plain),
            "counted, eager": functools.partial(time_eagerly, counted),
        }


def report(tokens: int, stopwatches: dict[str, timing.Stopwatch]) -> None:
    times = timing.median_times(stopwatches)
    print(f"{tokens:5} tokens, us: " + "; ".join(f"{name} {time_us:.0f}" for name, time_us in times.items()))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(torch.cuda.get_device_name())
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    layers = Layers()
    for tokens in TOKENS:
        report(tokens, layers.stopwatches(tokens))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
