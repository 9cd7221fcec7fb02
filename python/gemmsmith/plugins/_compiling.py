"""Compiles the kernels that a server's layers may need, while it starts.

Start-up would otherwise compile them one by one, and a rare batch size would stall a request for a second.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._ffi import tools, tuning
from gemmsmith._ops.formats import columns_of

_GEMM = r"fp8_gemm_(skinny|wide)_\d+x\d+_to_"
_LINEAR_KERNELS = re.compile(rf"quantize_rows|occupancy_probe|{_GEMM}bf16(_quantizing_bf16)?")
_EXPERT_KERNELS = re.compile(rf"moe_\w+|activate\w*|occupancy_probe|(m_grouped|\w*slot)_{_GEMM}(bf16|swiglu)\w*")
_ROWS = (1, 16, 256, 2048)  # between them, a layer takes each of its fused and unfused forms

_pools: list[ThreadPoolExecutor] = []  # none, or the one that is at work
_begun: set[Any] = set()  # kinds of layers, forms of weights, and kernels' texts


def compile_in_background(*, experts: bool) -> None:
    """Starts on the small kernels of this kind of layer, and on its GEMMs for blocks of 128x128."""
    if _is_new(experts) and tools.gpus():
        names = _EXPERT_KERNELS if experts else _LINEAR_KERNELS
        sources = tools.kernel_sources(tools.gpus()[0].target, serving_only=True)
        _start(source for source in sources if names.fullmatch(source.name))


def compile_candidates(call: Callable[[int], object], *weights: Tensor) -> None:
    """Starts on the kernel of every plan for the GEMMs that `call` makes with these weights, given a number of rows."""
    if weights[0].is_cuda and _is_new(tuple((tensor.dtype, tensor.shape) for tensor in weights)):
        for rows in _ROWS:
            _start(plan.kernel for plan in tuning.candidates(functools.partial(call, rows)))


def compile_linear(weight: tuple[Tensor, Tensor]) -> None:
    """`compile_candidates` for `linear`."""
    data = weight[0]

    def call(rows: int) -> None:
        x = data.new_empty((rows, columns_of(data)), dtype=torch.bfloat16)
        gemmsmith.linear(x, weight, constant_weights=True)

    compile_candidates(call, *weight)


def compile_experts(gate_up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]) -> None:
    """`compile_candidates` for `moe`."""
    data = down[0]
    activation = "relu2" if gate_up[0].shape[1] == columns_of(data) else "swiglu"

    def call(rows: int) -> None:
        x = data.new_empty((rows, data.shape[1]), dtype=torch.bfloat16)
        routing = (data.new_empty((rows, 2), dtype=dtype) for dtype in (torch.int32, torch.float32))
        gemmsmith.moe(x, gate_up, down, *routing, activation=activation)

    compile_candidates(call, *gate_up, *down)


def wait_for_compiles() -> None:
    while _pools:
        _pools.pop().shutdown()


def _is_new(work: Any) -> bool:
    is_new = work not in _begun
    _begun.add(work)
    return is_new


def _start(sources: Iterable[tools.KernelSource]) -> None:
    if not _pools:
        _pools.append(ThreadPoolExecutor(len(os.sched_getaffinity(0)), "gemmsmith-compile"))
    target = tools.gpus()[0].target
    for source in sources:
        if _is_new(source.text):
            _pools[0].submit(source.cache, target)  # a failure recurs at the launch
