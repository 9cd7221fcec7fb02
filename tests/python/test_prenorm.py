"""tf32_hc_prenorm_gemm."""

import random

import pytest
import torch

import gemmsmith
from gemmsmith.testing import calc_diff
from support import memory
from support.data import BF16, ExactData, RandomData
from support.limits import verify_at_sm_limits
from support.memory import bits
from support.refusals import assert_refused
from support.streams import capture, side_stream, stall, synchronize

FP32 = torch.float32


def nearest_tf32(values):
    fraction, exponent = torch.frexp(values.double().cpu())
    return torch.ldexp(torch.round(fraction * 2**11), exponent - 11).to(values.device)


class Prenorm:
    """Guarded tensors for one call. The layouts are those of a, b and the outputs."""

    name = "tf32_hc_prenorm_gemm"

    def __init__(self, device, m, n, k, splits=None, layouts=(memory.ROW_MAJOR,) * 3, data=ExactData, seed=0):
        self.data = data(device, seed)
        self.splits = splits
        self.arena = memory.Arena(device)
        slices = () if splits is None else (splits,)
        self.a = self.arena.input("a", self.data.values((m, k), BF16), layouts[0])
        self.b = self.arena.input("b", self.data.values((n, k), FP32), layouts[1])
        self.d = self.arena.output("d", (*slices, m, n), FP32, layouts[2])
        self.sqr_sum = self.arena.output("sqr_sum", (*slices, m), FP32, layouts[2])

    def run(self, **overrides):
        arguments = {"a": self.a, "b": self.b, "d": self.d, "sqr_sum": self.sqr_sum, "num_splits": self.splits}
        gemmsmith.tf32_hc_prenorm_gemm(**{**arguments, **overrides})

    def expected(self):
        a, b = self.a.double(), nearest_tf32(self.b)
        # tensor_split also makes its first pieces the longer ones.
        lengths = [64 * len(run) for run in torch.arange(-(-a.shape[1] // 64)).tensor_split(self.splits or 1)]
        runs = [slice(sum(lengths[:i]), sum(lengths[: i + 1])) for i in range(len(lengths))]
        d = torch.stack([a[:, run] @ b[:, run].T for run in runs])
        squares = torch.stack([a[:, run].square().sum(1) for run in runs])
        return d.reshape(self.d.shape), squares.reshape(self.sqr_sum.shape)

    def reset(self):
        memory.poison(self.d)
        memory.poison(self.sqr_sum)

    def check(self):
        for result, expected in zip((self.d, self.sqr_sum), self.expected(), strict=True):
            self.data.judge(result, expected, BF16)
        self.arena.check()

    def verify(self):
        self.reset()
        self.run()
        self.check()

    def output_bits(self):
        return torch.cat([bits(self.d).flatten(), bits(self.sqr_sum).flatten()])


@pytest.mark.parametrize(
    "shape",
    [(3, 24, 2048), (13, 24, 7168, 16), (137, 24, 1000, 3), (300, 30, 200), (520, 24, 2048), (70, 70, 77, 5)],
    ids=str,
)
def test_sanitized_shapes(device, shape):
    Prenorm(device, *shape).verify()


@pytest.mark.parametrize("m", [60, 250])
@pytest.mark.parametrize("n", [21, 29])
def test_sanitized_tiles_of_every_size(device, m, n):
    """With few SMs, the tiles that cover d best are chosen."""
    gemmsmith.set_num_sms(2)
    Prenorm(device, m, n, 1480, 3).verify()


@pytest.mark.parametrize("shape", [(0, 24, 64), (5, 0, 100), (5, 24, 0), (5, 0, 0)], ids=str)
@pytest.mark.parametrize("splits", [None, 3])
def test_empty_sizes(device, shape, splits):
    Prenorm(device, *shape, splits).verify()


@pytest.mark.parametrize("layout", [memory.PADDED, memory.ODD_PITCH, memory.MISALIGNED, memory.COLUMN_MAJOR], ids=repr)
@pytest.mark.parametrize("operand", [0, 1], ids=["a", "b"])
def test_sanitized_strides(device, layout, operand):
    layouts = [memory.PADDED, memory.PADDED, memory.ODD_PITCH]
    layouts[operand] = layout
    Prenorm(device, 37, 11, 603, 2, layouts).verify()


def test_random_calls(device):
    choose = random.Random(0)
    for seed in range(40):
        m, n, k = (choose.randint(1, choose.choice(limits)) for limits in ((20, 700), (32, 80), (300, 3000)))
        layouts = [choose.choice(memory.OUTPUT_LAYOUTS + [memory.PADDED] * 4) for _ in range(3)]
        Prenorm(device, m, n, k, choose.choice([None, 1, 2, 7]), layouts, seed=seed).verify()


@pytest.mark.parametrize("shape", [(5, 24, 4096), (1100, 24, 1024, 3)], ids=str)
def test_sm_limits(device, shape):
    verify_at_sm_limits(device, Prenorm(device, *shape))


def test_b_is_rounded_to_nearest_with_ties_to_even(device):
    a = torch.ones(1, 1, dtype=BF16, device=device)
    b = 1 + torch.tensor([[0.25], [0.5], [0.75], [1.5]], device=device) / 1024
    d = torch.empty(1, 4, device=device)
    gemmsmith.tf32_hc_prenorm_gemm(a, b, d, torch.empty(1, device=device))
    assert ((d - 1) * 1024).tolist() == [[0, 0, 1, 2]]


@pytest.mark.parametrize("splits", [None, 16])
def test_a_long_sum_is_as_accurate_as_fp32(device, splits):
    """Positive terms would show a tensor core's truncation."""
    call = Prenorm(device, 40, 24, 28672, splits, data=RandomData)
    call.a.abs_()
    call.b.abs_()
    call.run()
    for result, expected in zip((call.d, call.sqr_sum), call.expected(), strict=True):
        assert (result / expected - 1).abs().max() < 5e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k"), [(137, 7680), (4096, 28672)])
def test_close_to_pytorch_in_tf32(monkeypatch, m, k):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    call = Prenorm(torch.device("cuda"), m, 24, k, data=RandomData)
    call.run()
    assert calc_diff(call.d, call.a.float() @ call.b.T) < 1e-8
    assert calc_diff(call.sqr_sum, call.a.float().square().sum(1)) < 1e-8


@pytest.mark.parametrize("splits", [None, 16])
def test_repeats_are_bit_equal(device, splits):
    m, repeats = (4096, 20) if device.type == "cuda" else (64, 1)
    call = Prenorm(device, m, 24, 7168, splits, data=RandomData)
    call.verify()
    first = call.output_bits()
    for pdl in (False, True):
        gemmsmith.set_pdl(pdl)
        for _ in range(repeats):
            call.reset()
            with side_stream(device)():
                call.run()
                call.run()
            synchronize(device)
            assert torch.equal(call.output_bits(), first)


def test_deterministic_rows_do_not_depend_on_m_or_the_sm_limit(device):
    gemmsmith.use_deterministic_algorithms(True)
    call = Prenorm(device, 700, 24, 2048, data=RandomData)
    call.verify()
    whole = call.output_bits()
    gemmsmith.set_num_sms(3)
    call.reset()
    for rows in (slice(0, 1), slice(1, 30), slice(30, 700)):
        call.run(a=call.a[rows], d=call.d[rows], sqr_sum=call.sqr_sum[rows])
    assert torch.equal(call.output_bits(), whole)


def test_graphs_on_two_streams(device):
    calls = [Prenorm(device, 40, 24, 2048, seed=seed) for seed in (1, 2)]
    replays = [capture(device, call.run) for call in calls]
    streams = [side_stream(device) for _ in calls]
    for _ in range(8):
        for stream, replay in zip(streams, replays, strict=True):
            with stream():
                replay()
    synchronize(device)
    for call in calls:
        call.check()


def test_waits_for_the_call_that_writes_its_input(device):
    """The first call lets the second start early, and its d is the second's b."""
    first = Prenorm(device, 24, 64, 8192)
    second = Prenorm(device, 5, 24, 64, seed=1)
    second.b = first.d
    for _ in range(3):
        first.reset()
        second.reset()
        stall(device)
        first.run()
        second.run()
        second.check()


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (RuntimeError, ["a", "float32", "bfloat16"], lambda c: {"a": c.a.float()}),
        (RuntimeError, ["b", "bfloat16", "float32"], lambda c: {"b": c.b.to(BF16)}),
        (RuntimeError, ["sqr_sum", "bfloat16"], lambda c: {"sqr_sum": c.sqr_sum.to(BF16)}),
        (RuntimeError, ["b looks transposed"], lambda c: {"b": c.b.T}),
        (RuntimeError, ["d", "[2, 8, 24]"], lambda c: {"d": c.d[:, :4]}),
        (RuntimeError, ["sqr_sum", "[2, 4]", "[2, 8]"], lambda c: {"sqr_sum": c.sqr_sum[:, :4]}),
        (RuntimeError, ["d", "num_splits"], lambda c: {"num_splits": None}),
        (RuntimeError, ["d", "num_splits is 3"], lambda c: {"num_splits": 3}),
        (RuntimeError, ["num_splits is 0"], lambda c: {"num_splits": 0}),
        (RuntimeError, ["d", "last stride"], lambda c: {"d": c.d.new_empty(2, 24, 8).mT}),
        (RuntimeError, ["d", "overlaps sqr_sum"], lambda c: {"sqr_sum": c.d[:, :, 0]}),
        (RuntimeError, ["d", "overlaps b"], lambda c: {"b": c.d.view(24, 16)}),
        (RuntimeError, ["sqr_sum", "overlaps itself"], lambda c: {"sqr_sum": c.sqr_sum[:1].expand(2, 8)}),
        (TypeError, ["sqr_sum", "None"], lambda c: {"sqr_sum": None}),
        (TypeError, ["num_splits", "2.0"], lambda c: {"num_splits": 2.0}),
    ],
)
def test_bad_arguments(device, error, words, change):
    call = Prenorm(device, 8, 24, 16, 2)
    assert_refused(call, error, words, change(call))
