"""Gloo ranks on the loopback interface, which are started once and run one test after another."""

import contextlib
import functools
import signal
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed

from support.data import each_part
from support.moe import Layer
from support.processes import TIME_LIMIT_SECONDS, new_process

COUNT = 4
TOKENS = [9, 0, 12, 1]  # on each rank
TIMEOUT = timedelta(seconds=30)


class Ranks:
    def __init__(self, count=COUNT):
        self._count = count
        self._stack = contextlib.ExitStack()
        self._processes = []

    def start(self, function, *arguments):
        """The futures of `function(*arguments)` on every rank."""
        if not self._processes:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory())
            environment = {"GLOO_SOCKET_IFNAME": "lo"}
            self._processes = [self._stack.enter_context(new_process(environment)) for _ in range(self._count)]
            for rank, process in enumerate(self._processes):
                process.submit(_join, rank, self._count, folder)
        return [process.submit(_within_the_time_limit, function, *arguments) for process in self._processes]

    def run(self, function, *arguments):
        futures = self.start(function, *arguments)
        if errors := [error for future in futures if (error := future.exception())]:
            self.close()  # they may be out of step
            raise min(errors, key=lambda error: "the exchange with the other ranks failed" in str(error))
        return [future.result() for future in futures]

    def close(self):
        """The next call gets new ranks."""
        self._processes = []
        self._stack.close()


@functools.cache
def group_of(size):
    """This rank's group, when all are split into groups of `size`. Every rank must ask at the same time."""
    return distributed.new_subgroups(size, timeout=TIMEOUT)[0]


@contextlib.contextmanager
def only_rank(device):
    """A group of this process alone: NCCL on a GPU, and gloo on the CPU."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)
        try:
            yield distributed.group.WORLD
        finally:
            if device.type == "cuda":
                torch.cuda.synchronize()
            distributed.destroy_process_group()


def layer_of_this_rank(device, kind, tokens=None, **sizes):
    """All the experts, which are the same on every rank, and tokens of this rank's own."""
    common = Layer.make(device, kind, **sizes)
    own = Layer.make(device, kind, TOKENS[distributed.get_rank()] if tokens is None else tokens, **sizes)
    return own.but(w_gate_up=common.w_gate_up, w_down=common.w_down)


def own_weights(layer, group):
    weights = layer.w_gate_up, layer.w_down
    return [each_part(operand, lambda tensor: tensor.chunk(group.size())[group.rank()]) for operand in weights]


def _within_the_time_limit(function, *arguments):
    """The limit is for each call, since the ranks idle while other tests run."""
    signal.alarm(TIME_LIMIT_SECONDS)
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


def _join(rank, count, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, count, rank)
