"""Times calls against each other, with operands that are not in the cache.

    times = time_calls({"ours": lambda o: multiply(o["a"], o["b"], o["d"])}, {"a": a, "b": b, "d": d})

On a GPU each call is captured in a CUDA graph that walks over copies of the operands. A time therefore holds every
kernel that the call launches and the gaps between them, but none of the host's work.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Operands = dict[str, Tensor]
Call = Callable[[Operands], object]
Stopwatch = Callable[[], float]  # runs a recorded call, and gives microseconds for each

_L2_MULTIPLE = 5  # the copies fill L2 this many times over
MAX_COPIES = 1024
_ALIGNMENT = 512  # as PyTorch's allocator aligns; cuBLAS picks slower kernels for less
_ROUNDS = 9
_BUDGET_SECONDS = 3.0


def replicate(tensor: Tensor, count: int) -> Sequence[Tensor]:
    """Copies with the tensor's strides, cut from one allocation."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    pitch = math.ceil(span * tensor.element_size() / _ALIGNMENT) * _ALIGNMENT // tensor.element_size()
    block = tensor.new_empty(count * pitch).as_strided((count, *tensor.shape), (pitch, *tensor.stride()))
    return block.copy_(tensor).unbind()


def rotating_copies(operands: Operands, count: int | None = None) -> list[Operands]:
    """Copies of the operands: by default enough that each has left a GPU's L2 before its next turn."""
    if count is None:
        count = 1
        device = _device_of(operands)
        if device.type == "cuda":
            wanted_bytes = _L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size
            count = min(MAX_COPIES, max(2, math.ceil(wanted_bytes / sum(t.nbytes for t in operands.values()))))
    copies = {name: replicate(tensor, count) for name, tensor in operands.items()}
    return [{name: tensors[index] for name, tensors in copies.items()} for index in range(count)]


def record(call: Call, copies: Sequence[Operands]) -> Stopwatch:
    """Prepares to time `call` once on each copy."""
    calls = [functools.partial(call, operands) for operands in copies]
    device = _device_of(copies[0])
    if device.type == "cuda":
        return record_graph(calls, device)
    calls[0]()
    return functools.partial(_time_on_host, calls)


def record_graph(calls: Sequence[Callable[[], object]], device: torch.device) -> Stopwatch:
    """Prepares to time the calls, one after another, on a GPU."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_capture_stream(device)):
        calls[0]()  # lets a library set up its state for this stream outside the capture
        torch.cuda.synchronize(device)
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return functools.partial(_time_graph, graph, calls)  # which keeps alive the tensors that the graph reads


def median_times(stopwatches: Mapping[str, Stopwatch]) -> dict[str, float]:
    """Microseconds for each call. They take turns, so that a drifting clock or temperature favours none."""
    samples: dict[str, list[float]] = {name: [] for name in stopwatches}
    deadline = time.monotonic() + _BUDGET_SECONDS
    for _ in range(_ROUNDS):
        for name, stopwatch in stopwatches.items():
            samples[name].append(stopwatch())
        if time.monotonic() > deadline:
            break
    return {name: statistics.median(values) for name, values in samples.items()}


def time_calls(calls: Mapping[str, Call], operands: Operands) -> dict[str, float]:
    """The median microseconds of each call. They run on copies, so `operands` is left as it was."""
    copies = rotating_copies(operands)
    return median_times({name: record(call, copies) for name, call in calls.items()})


def _device_of(operands: Operands) -> torch.device:
    return next(iter(operands.values())).device


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since PyTorch keeps a cuBLAS workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _time_on_host(calls: Sequence[Callable[[], object]]) -> float:
    began = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - began) * 1e6 / len(calls)


def _time_graph(graph: torch.cuda.CUDAGraph, calls: Sequence[object]) -> float:
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # runs while the host queues what follows, so that no launch delay falls between the events
    before.record()
    graph.replay()
    after.record()
    after.synchronize()
    seconds = float(before.elapsed_time(after)) / 1e3
    time.sleep(min(4 * seconds, 0.02))  # a GPU at its power limit would run the next contender at a lower clock
    return seconds * 1e6 / len(calls)
