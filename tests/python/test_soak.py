"""Eight threads on their own streams make random calls. Every result must be right, and memory must stay flat.

    pytest -s tests/python/test_soak.py --soak-seconds 60

The GPU's free memory is part of the test, so no other process may use the GPU meanwhile.
"""

import collections
import ctypes
import gc
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import gemmsmith
from support import memory
from support.batched import Einsum
from support.data import BF16, FP8, PER_ROW
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.indexer import PagedIndexer, UnpagedIndexer
from support.moe import Layer
from support.streams import side_stream

THREADS = 8
CASES_IN_FLIGHT = 4  # of each thread, launched back to back before any is checked
LAUNCHES = 8  # of each case
MEASUREMENTS = 6
MEBIBYTE = 2**20
HOST_ALLOWANCE = 16 * MEBIBYTE
KERNEL_ALLOWANCE = MEBIBYTE  # on the host and on the GPU, for a kernel that is first needed after the warm-up
DRIVER_PAGE = 2 * MEBIBYTE
M_TRIM_THRESHOLD = -1  # mallopt's parameters, from <malloc.h>
M_MMAP_THRESHOLD = -3


def size(rng, most, step=1):
    return step * rng.randint(1, rng.choice([min(most, 64), most]) // step)


def group_sizes(rng):
    return [rng.choice([0, size(rng, 300), size(rng, 300)]) for _ in range(rng.randint(0, 5))] + [size(rng, 300)]


def dense(device, rng, **options):
    layouts = {"a": rng.choice([memory.ROW_MAJOR, memory.ROW_MAJOR, memory.MISALIGNED])}  # which needs workspace
    shape = size(rng, 2000), size(rng, 2000, 8), size(rng, 4096)
    return DenseGemm(device, *shape, operands=rng.choice([FP8, BF16]), layouts=layouts, **options)


def weight_gradient(device, rng, **options):
    shape = size(rng, 1000), size(rng, 1000, 8), size(rng, 2000)
    return DenseGemm(device, *shape, recipe=PER_ROW, dtype=torch.float32, **options)


def contiguous(device, rng, **options):
    return ContiguousGemm(device, group_sizes(rng), size(rng, 1000, 8), size(rng, 2000), **options)


def masked(device, rng, **options):
    return MaskedGemm(device, group_sizes(rng), 300, size(rng, 1000, 8), size(rng, 2000), **options)


def k_grouped(device, rng, **options):
    return KGroupedGemm(device, group_sizes(rng), size(rng, 500, 8), size(rng, 500, 8), **options)


def einsum(device, rng, **options):
    sizes = {"b": size(rng, 300), "h": size(rng, 8), "r": size(rng, 512, 8), "d": size(rng, 256, 8)}
    return Einsum(device, "bhr,hdr->bhd", sizes, **options)


def indexer(device, rng, **options):
    keys = size(rng, 2000)
    ends = [rng.randint(0, keys) for _ in range(size(rng, 100))]
    return UnpagedIndexer(device, [rng.randint(0, end) for end in ends], ends, keys, **options)


def paged_indexer(device, rng, **options):
    return PagedIndexer(device, [size(rng, 2000) for _ in range(size(rng, 8))], 2048, **options)


class ExpertLayer:
    def __init__(self, device, rng, seed):
        sizes = size(rng, 300), size(rng, 4), size(rng, 8), size(rng, 512, 64), size(rng, 256, 64)
        self.layer = Layer.make(device, rng.choice(["fp8", "bf16"]), *sizes)

    def run(self):
        self.result = self.layer.run()

    def check(self):
        self.layer.check(self.result)


OPERATIONS = [dense, weight_gradient, contiguous, masked, k_grouped, einsum, indexer, paged_indexer, ExpertLayer]


class Worker(threading.local):
    def __init__(self, device, seeds):
        self.device = device
        self.rng = random.Random(next(seeds))
        self.on_stream = side_stream(device)

    def check(self, operations):
        with self.on_stream():
            cases = [make(self.device, self.rng, seed=self.rng.getrandbits(32)) for make in operations]
            for case in cases * LAUNCHES:
                case.run()
            for case in cases:
                case.check()

    def warm_up(self, barrier):
        barrier.wait()  # so that each thread takes one task
        self.check(self.rng.sample(OPERATIONS, len(OPERATIONS)))

    def work_until(self, deadline):
        checked = collections.Counter()
        while not checked or time.monotonic() < deadline:
            operations = self.rng.choices(OPERATIONS, k=CASES_IN_FLIGHT)
            self.check(operations)
            checked.update(make.__name__ for make in operations)
        return checked


def hold_malloc_thresholds():
    """Keeps both at glibc's starting value, for the rest of the process.

    Otherwise they rise with the largest block that was freed, and each thread's heap keeps up to 64 MiB of this test's
    freed inputs resident at its top, where malloc_trim does not reach.
    """
    for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        assert ctypes.CDLL(None).mallopt(parameter, 128 * 1024) == 1


class Usage(NamedTuple):
    host: int
    tensors: int
    driver: int  # what the GPU holds outside PyTorch's allocator
    kernels: int

    @staticmethod
    def now():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        ctypes.CDLL(None).malloc_trim(0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        free, total = torch.cuda.mem_get_info()
        driver = total - free - torch.cuda.memory_reserved()
        tensors = torch.cuda.memory_stats()["requested_bytes.all.current"]
        return Usage(pages * os.sysconf("SC_PAGE_SIZE"), tensors, driver, gemmsmith.stats()["loaded"])


@pytest.mark.gpu
def test_results_stay_right_and_memory_stays_flat(pytestconfig):
    hold_malloc_thresholds()
    period = pytestconfig.getoption("--soak-seconds") / MEASUREMENTS
    worker = Worker(torch.device("cuda"), iter(range(THREADS + 1)))
    checked = collections.Counter()
    usages = []
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(worker.warm_up, [threading.Barrier(THREADS)] * THREADS))
        for _ in range(1 + MEASUREMENTS):  # the first period is warm-up too
            for counts in threads.map(worker.work_until, [time.monotonic() + period] * THREADS):
                checked += counts
            usages.append(Usage.now())
            host, tensors, driver = (value / MEBIBYTE for value in usages[-1][:3])
            print(
                f"{checked.total():6} cases, {usages[-1].kernels} kernels; MiB: {host:.1f} on the host, "
                f"{tensors:.1f} in tensors, {driver:.1f} in the driver"
            )
    print(dict(checked))

    first, last = usages[0], usages[-1]
    for_kernels = (last.kernels - first.kernels) * KERNEL_ALLOWANCE
    assert last.tensors == first.tensors
    assert last.driver - first.driver <= for_kernels + DRIVER_PAGE
    assert last.host - first.host <= for_kernels + HOST_ALLOWANCE
