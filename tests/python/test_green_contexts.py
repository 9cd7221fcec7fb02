"""Calls inside a green context, which has only some of the GPU's SMs and a null stream of its own."""

import contextlib
import os
import re

import pytest
import torch

from support.dense import BOTH_FAMILIES, DenseGemm
from support.indexer import PagedIndexer
from support.moe import Layer
from support.processes import in_new_process
from support.streams import stall

pytestmark = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.process]

SMS = 32
CUDA = torch.device("cuda")
NEEDS_SCRATCH = (5, 328, 200)
SPLITS_K = (4, 256, 16384)


@contextlib.contextmanager
def as_the_current_context(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def on_its_stream(green):
    return torch.cuda.stream(green.Stream())


def work_in_a_partition(entry, log):
    """Returns why this PyTorch or driver cannot, or else None."""
    torch.zeros(1, device=CUDA)
    try:
        from torch.cuda.green_contexts import GreenContext

        green = GreenContext.create(num_sms=SMS, device_id=0)
        partition = entry(green)
    except (ImportError, AttributeError, RuntimeError) as error:
        return repr(error)

    gemms = [DenseGemm(CUDA, *shape) for shape in [*BOTH_FAMILIES, NEEDS_SCRATCH, SPLITS_K, (2048, 4096, 256)]]
    indexer = PagedIndexer(CUDA, [[700], [3000]], 4096)
    layer = Layer.make(CUDA)
    torch.cuda.synchronize()
    with partition, log.open("w") as file:
        errors = os.dup(2)
        os.dup2(file.fileno(), 2)
        for gemm in gemms:
            gemm.verify()
        indexer.verify()
        os.dup2(errors, 2)
        layer.check(layer.run())
        for gemm in gemms:
            stall(CUDA)  # a kernel on any other stream would now run before `verify` spoils its output
            gemm.verify()

    torch.cuda.synchronize()
    del partition, green
    for gemm in gemms:  # the kernels outlive the context in which they were first needed
        gemm.verify()
    return None


@pytest.mark.parametrize("entry", [as_the_current_context, on_its_stream])
def test_calls_keep_their_order_and_are_planned_for_the_partition(entry, tmp_path):
    log = tmp_path / "log"
    if obstacle := in_new_process(work_in_a_partition, entry, log, environment={"GEMMSMITH_LOG": 1}):
        pytest.skip(f"needs green contexts: {obstacle}")
    grids = [int(count) for count in re.findall(r"launch +(\d+) blocks", log.read_text())]
    assert max(grids) in (SMS, 2 * SMS)  # two blocks may share an SM
