"""Calls keep their order on a stream, and stay apart on different streams and threads.

With programmatic dependent launch a kernel starts before the one in front has ended, which these tests provoke.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gemmsmith
from support import memory
from support.data import A_BLOCK, B_BLOCK, ExactData
from support.dense import BOTH_FAMILIES, DenseGemm, shape_id
from support.indexer import LARGEST, PagedIndexer
from support.memory import bits
from support.moe import Layer
from support.samples import Samples
from support.streams import capture, side_stream, stall, synchronize

both_families = pytest.mark.parametrize("shape", BOTH_FAMILIES, ids=shape_id)
with_and_without_scratch = pytest.mark.parametrize("layout", [memory.ROW_MAJOR, memory.MISALIGNED], ids=repr)
ROUNDS = 3  # the first may stop to load a kernel, which hides a race


def copying_gemm(target, source, k):
    """A GEMM with alpha = 0, which copies `c` to `d`. Unlike PyTorch's kernels, it lets the next one start early."""
    if target.itemsize == 1:
        target, source = target.view(torch.float16), source.view(torch.float16)
    target, source = torch.atleast_2d(target, source)
    data = ExactData(target.device)
    a = data.quantized((target.shape[0], k), A_BLOCK)
    b = data.quantized((target.shape[1], k), B_BLOCK)
    return lambda: gemmsmith.fp8_gemm_nt(a, b, target, source, alpha=0.0)


@both_families
@pytest.mark.parametrize("producer", ["pytorch", "gemm"])
@pytest.mark.parametrize(
    ("name", "constant_weights"),
    [("b", False), ("b_scales", False), *itertools.product(["a", "a_scales", "c", "bias"], [False, True])],
)
def test_input_written_by_the_kernel_before(device, shape, producer, name, constant_weights):
    gemm = DenseGemm(device, *shape, c="separate", bias=torch.bfloat16)
    tensor = gemm.inputs[name]
    values = tensor.clone()
    produce = copying_gemm(tensor, values, k=2048) if producer == "gemm" else lambda: tensor.copy_(values)
    for _ in range(ROUNDS):
        gemm.reset()
        memory.poison(tensor)
        stall(device)
        produce()
        gemm.run(constant_weights=constant_weights)
        gemm.check()


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("layer", ["linear", "mlp", "moe"])
def test_inputs_of_a_layer_written_by_the_kernel_before(device, layer, rows):
    experts = Layer.make(device, tokens=rows, top_k=4, hidden=256, intermediate=256)
    experts.topk_idx = experts.topk_idx.clamp_min(0)
    gate_up, down = (tuple(part[0] for part in pair) for pair in (experts.w_gate_up, experts.w_down))
    call, inputs = {
        "linear": (lambda: gemmsmith.linear(experts.x, gate_up), gate_up),
        "mlp": (lambda: gemmsmith.mlp(experts.x, gate_up, down, residual=experts.x), (*gate_up, *down)),
        "moe": (experts.run, (*experts.w_gate_up, *experts.w_down, experts.topk_weights)),
    }[layer]
    expected = call()
    for tensor in (experts.x, *inputs):
        matrix = tensor.flatten(0, -2)
        produce = copying_gemm(matrix, matrix.clone(), k=2048)
        for _ in range(ROUNDS):
            memory.poison(matrix)
            stall(device)
            produce()
            assert torch.equal(call(), expected)


@pytest.mark.gpu
@pytest.mark.hopper
def test_tile_counters_survive_replays_and_two_streams():
    device = torch.device("cuda")
    gemms = [DenseGemm(device, 4100, 4360, 2064) for _ in range(2)]
    before = gemmsmith.stats()["scratch_bytes"]
    gemms[0].verify()
    assert gemmsmith.stats()["scratch_bytes"] > before, "it takes no counter"
    replay = capture(device, lambda: [gemms[0].run() for _ in range(3)])
    for _ in range(ROUNDS):
        for gemm in gemms:
            gemm.reset()
        with side_stream(device)():
            for _ in range(3):
                gemms[1].run()
        replay()
        synchronize(device)
        for gemm in gemms:
            gemm.check()


@pytest.mark.gpu
def test_another_thread_may_change_the_settings_during_a_layer():
    layer = Layer.make("cuda", tokens=1)
    layer.topk_idx.clamp_min_(0)
    expected = layer.run()
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [layer.run() for _ in range(100)])
        for limit in itertools.takewhile(lambda _: not results.done(), itertools.cycle([4, 0])):
            gemmsmith.set_num_sms(limit)
    assert all(torch.equal(result, expected) for result in results.result())


@pytest.mark.parametrize("name", ["context_lens", "block_table"])
@pytest.mark.parametrize("stale", [0, 1, 700, LARGEST])
def test_indexer_bounds_written_by_the_kernel_before(device, name, stale):
    """Hopper's kernel reads them early, to prefetch."""
    call = PagedIndexer(device, [[700], [3], [0], [1500]], 1500, heads=16, spoils=False)
    tensor = call.inputs[name]
    produce = copying_gemm(tensor.view(torch.float32), tensor.clone().view(torch.float32), k=16384)
    for _ in range(ROUNDS):
        logits = call.guarded_logits()
        tensor.fill_(stale)
        stall(device)
        produce()
        call.run_into(logits)
        call.check(is_guarded=True)


@both_families
@pytest.mark.parametrize("name", ["a", "a_scales", "b", "b_scales", "c"])
def test_input_overwritten_by_the_next_call(device, shape, name):
    gemm = DenseGemm(device, *shape, c="separate")
    tensor = gemm.inputs[name]
    values = tensor.clone()
    erase = copying_gemm(tensor, torch.zeros_like(tensor), k=16)
    for _ in range(ROUNDS):
        gemm.reset()
        stall(device)
        gemm.run()
        erase()
        assert not bits(tensor).any()
        tensor.copy_(values)
        gemm.check()


@both_families
@pytest.mark.parametrize("constant_weights", [False, True])
def test_output_overwritten_by_the_next_call(device, shape, constant_weights):
    slow = DenseGemm(device, *shape[:2], 4096, seed=1)
    quick = DenseGemm(device, *shape[:2], 128)
    for _ in range(ROUNDS):
        stall(device)
        slow.run(d=quick.d)
        quick.run(constant_weights=constant_weights)
        quick.check()


@both_families
@with_and_without_scratch
@pytest.mark.parametrize("pdl", [True, False])
def test_chain_that_accumulates_in_place(device, shape, layout, pdl):
    gemmsmith.set_pdl(pdl)
    parts = [DenseGemm(device, *shape, dtype=torch.float32, layouts={"a": layout}, seed=seed) for seed in range(3)]
    total = parts[0].d
    for _ in range(ROUNDS):
        total.zero_()
        stall(device)
        for part in parts * 2:
            part.run(d=total, c=total, constant_weights=True)
        parts[0].data.judge(total, 2 * sum(part.expected() for part in parts))


@both_families
def test_work_goes_to_the_current_stream(device, shape):
    gemm = DenseGemm(device, *shape)
    gemm.verify()
    scales = gemm.a[1].clone()
    memory.poison(gemm.a[1])
    with side_stream(device)():
        stall(device)
        gemm.a[1].copy_(scales)
        gemm.run()  # on any other stream it would read NaN
    synchronize(device)
    gemm.check()


@pytest.mark.gpu
@both_families
@with_and_without_scratch
def test_warm_call_does_not_wait_for_the_gpu(shape, layout):
    gemm = DenseGemm(torch.device("cuda"), *shape, layouts={"a": layout})
    gemm.verify()
    torch.cuda._sleep(400_000_000)  # about 0.2 s
    stalled = torch.cuda.Event()
    stalled.record()
    gemm.run()
    assert not stalled.query()


@with_and_without_scratch
@pytest.mark.parametrize("shape", [(16, 256, 7168), (520, 520, 256)], ids=shape_id)
def test_two_streams_eagerly_and_in_graphs(device, shape, layout):
    rounds = 64
    gemms = [DenseGemm(device, *shape, dtype=torch.float32, layouts={"b": layout}, seed=seed) for seed in (0, 1)]
    eager = [lambda gemm=gemm: gemm.run(c=gemm.d) for gemm in gemms]

    def interleave(steps):
        for gemm in gemms:
            gemm.d.zero_()
        stall(device)
        streams = [side_stream(device) for _ in steps]
        for _ in range(rounds):
            for stream, step in zip(streams, steps, strict=True):
                with stream():
                    step()
        synchronize(device)
        for gemm in gemms:
            gemm.data.judge(gemm.d, rounds * gemm.expected())
            gemm.arena.check()

    interleave(eager)
    interleave([capture(device, step) for step in eager])


class Sampled:
    """A call of support/samples.py, and the bits that it leaves in all its tensors when it runs alone."""

    def __init__(self, name, arguments, keywords):
        self.name = name
        self._call = lambda: getattr(gemmsmith, name)(*arguments, **keywords)
        self._tensors = [bits(leaf) for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)]
        self._before = [tensor.clone() for tensor in self._tensors]
        self.run()
        self._alone = [tensor.clone() for tensor in self._outcome]

    def run(self):
        for tensor, before in zip(self._tensors, self._before, strict=True):
            tensor.copy_(before)
        results = [bits(leaf) for leaf in tree_leaves(self._call()) if torch.is_tensor(leaf)]
        self._outcome = self._tensors + results

    def erase(self):
        for tensor in self._outcome:
            tensor.zero_()

    def check(self):
        assert all(map(torch.equal, self._outcome, self._alone)), self.name


@pytest.mark.parametrize("family", ["batched", "indexer"])
def test_other_operations_on_two_streams_eagerly_and_in_graphs(device, family):
    def interleave(calls, steps):
        for call in calls:
            call.erase()  # work on the wrong stream would read these zeros
        streams = [side_stream(device) for _ in calls]
        for stream in streams:
            with stream():
                stall(device)
        for _ in range(ROUNDS):
            for stream, step in zip(streams, steps, strict=True):
                with stream():
                    step()
        synchronize(device)
        for call in calls:
            call.check()

    for pair in zip(*(getattr(Samples(device, seed), family)() for seed in (0, 1)), strict=True):
        calls = [Sampled(*sample) for sample in pair]
        interleave(calls, [call.run for call in calls])
        interleave(calls, [capture(device, call.run) for call in calls])


@both_families
@with_and_without_scratch
def test_graph_follows_new_inputs(device, shape, layout):
    gemm = DenseGemm(device, *shape, layouts={"a": layout, "d": layout})
    replay = capture(device, gemm.run)
    assert memory.is_poisoned(gemm.d)
    for _ in range(2):
        for tensor, values in zip(gemm.a, gemm.data.quantized(gemm.a[0].shape, A_BLOCK), strict=True):
            tensor.copy_(values)
        gemm.inputs_changed()
        replay()
        gemm.check()


@with_and_without_scratch
def test_calls_from_new_threads(device, layout):
    gemms = [
        DenseGemm(device, *shape, layouts={"a": layout}, seed=seed) for shape in BOTH_FAMILIES for seed in range(2)
    ]
    synchronize(device)

    def work(gemm):  # the thread's first use of CUDA, so it has no context
        for _ in range(5):
            gemm.run()

    with ThreadPoolExecutor(len(gemms)) as threads:
        list(threads.map(work, gemms))
    synchronize(device)
    for gemm in gemms:
        gemm.check()


@pytest.mark.gpu
@both_families
def test_call_runs_on_the_gpu_of_its_tensors(shape):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for index in (0, 1, 0):
        DenseGemm(torch.device("cuda", index), *shape, layouts={"a": memory.MISALIGNED}).verify()
        assert torch.cuda.current_device() == 0
