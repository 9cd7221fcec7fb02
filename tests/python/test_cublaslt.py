"""The cuBLASLt wrappers. tests/cpp/cublaslt checks what they tell cuBLASLt."""

import ctypes
import gc

import pytest
import torch

import gemmsmith
from support import memory
from support.data import BF16, E5M2, FP8, ExactData, RandomData
from support.limits import each_sm_limit
from support.processes import in_new_process
from support.refusals import assert_refused
from support.streams import capture, side_stream, stall, synchronize

FP16 = torch.float16
FP32 = torch.float32
E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


class Gemm:
    """Guarded tensors for one call. `c` is None, "separate" or "d", and the layouts are of the nt view."""

    def __init__(self, device, m, n, k, *, suffix="nt", types=(BF16, BF16, BF16), layouts=None, c=None, data=None):
        self.name = f"cublaslt_gemm_{suffix}"
        self.data = data or ExactData(device)
        self.arena = memory.Arena(device)
        self.types = types
        layouts = layouts or [memory.ROW_MAJOR] * 3
        self.a, self.b, self.expected = self.operands(m, n, k, layouts)
        self.d = self.arena.output("d", (m, n), types[2], layouts[2])
        self.c = None
        if c:
            self.addend = self.data.values((m, n), types[2])
            self.expected += self.addend.double()
            self.c = self.d if c == "d" else self.arena.input("c", self.addend, memory.PADDED)
        if suffix[0] == "t":
            self.a = self.a.T
        if suffix[1] == "n":
            self.b = self.b.T

    def operands(self, m, n, k, layouts):
        a = self.arena.input("a", self.data.values((m, k), self.types[0]), layouts[0])
        b = self.arena.input("b", self.data.values((n, k), self.types[1]), layouts[1])
        return a, b, a.float().double() @ b.float().double().T

    def run(self, **overrides):
        getattr(gemmsmith, self.name)(**{"a": self.a, "b": self.b, "d": self.d, "c": self.c, **overrides})

    def verify(self):
        memory.poison(self.d)
        if self.c is self.d:
            self.d.copy_(self.addend)
        self.run()
        self.data.judge(self.d, self.expected, self.types[0])
        self.arena.check()


class Nvfp4Gemm(Gemm):
    def __init__(self, device, m, n, k, dtype=FP32, c=None):
        super().__init__(device, m, n, k, types=(None, None, dtype), c=c)
        self.name = "cublaslt_nvfp4_gemm_nt"

    def operands(self, m, n, k, layouts):
        (a, a_values), (b, b_values) = self.operand(m, k), self.operand(n, k)
        return a, b, a_values @ b_values.T

    def operand(self, rows, k):
        generator = torch.Generator().manual_seed(rows)
        codes = torch.randint(16, (rows, k), generator=generator)
        scales = torch.randint(1, 8, (rows, k // 16), generator=generator) / 2
        tiled = torch.full((-(-rows // 128), -(-k // 64), 32, 4, 4), memory.POISON, dtype=torch.uint8)
        r, j = torch.arange(rows)[:, None], torch.arange(k // 16)
        tiled[r // 128, j // 4, r % 32, r % 128 // 32, j % 4] = scales.to(FP8).view(torch.uint8)
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        values = torch.tensor(E2M1_VALUES).double()[codes] * scales.repeat_interleave(16, 1)
        device = self.arena.device
        return (packed.to(device), tiled.to(device)), values.to(device)


@pytest.mark.parametrize("suffix", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("a_layout", [memory.ROW_MAJOR, memory.COLUMN_MAJOR], ids=repr)
@pytest.mark.parametrize("b_layout", [memory.PADDED, memory.ALIGNED_COLUMNS], ids=repr)
def test_order_is_read_from_the_strides(device, suffix, a_layout, b_layout):
    Gemm(device, 40, 72, 136, suffix=suffix, layouts=[a_layout, b_layout, memory.PADDED]).verify()


@pytest.mark.parametrize(
    "types",
    [(BF16, BF16, FP32), (FP16,) * 3, (FP16, FP16, FP32), (FP32,) * 3, (FP8, FP8, BF16), (E5M2, FP8, FP32)],
    ids=str,
)
@pytest.mark.parametrize("c", [None, "separate", "d"])
def test_types_and_addends(device, types, c):
    # K is short enough that every sum is exact in d's type too, wherever cuBLASLt rounds.
    Gemm(device, 48, 80, 32, types=types, c=c).verify()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 33, 70), (33, 1, 70), (33, 17, 1), (4, 64, 7168)], ids=str)
@pytest.mark.parametrize("layout", [memory.ROW_MAJOR, memory.COLUMN_MAJOR], ids=repr)
def test_thin_shapes(device, shape, layout):
    Gemm(device, *shape, types=(BF16, BF16, FP32), layouts=[layout, layout, memory.ROW_MAJOR]).verify()


def test_an_algorithm_for_aligned_tensors_is_not_reused_for_others(device):
    for layout in [memory.ROW_MAJOR, memory.MISALIGNED, memory.ODD_PITCH]:
        Gemm(device, 128, 128, 256, layouts=[layout] * 3).verify()


def test_random_data_under_sm_limits(device):
    gemm = Gemm(device, 64, 192, 4096, data=RandomData(device))
    for _ in each_sm_limit(device, (16, 113)):
        gemm.verify()


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("c", [None, "separate", "d"])
def test_empty_k_gives_c_or_zero(device, dtype, c):
    Gemm(device, 5, 19, 0, types=(BF16, BF16, dtype), layouts=[memory.PADDED] * 3, c=c).verify()


@pytest.mark.parametrize("shape", [(0, 8, 16), (8, 0, 16)], ids=str)
def test_empty_output(device, shape):
    Gemm(device, *shape).verify()


def test_two_streams_and_their_graphs(device):
    """A long K and a small d make cuBLASLt split K, through its workspace."""
    rounds = 64 if device.type == "cuda" else 2
    gemms = [
        Gemm(device, 32, 64, 7168, types=(BF16, BF16, FP32), c="d", data=ExactData(device, seed)) for seed in (1, 2)
    ]
    for gemm in gemms:
        gemm.d.copy_(gemm.addend)
    replays = [capture(device, gemm.run) for gemm in gemms]
    streams = [side_stream(device) for _ in gemms]
    for calls in ([gemm.run for gemm in gemms], replays):
        for turn in range(rounds):
            for stream, call in zip(streams, calls, strict=True):
                with stream():
                    if turn == 0:
                        stall(device)
                    call()
    synchronize(device)
    for gemm in gemms:
        addend = gemm.addend.double()
        gemm.data.judge(gemm.d, addend + 2 * rounds * (gemm.expected - addend))


def first_call_in_a_capture():
    device = torch.device("cuda")
    gemm = Gemm(device, 32, 64, 7168)
    capture(device, gemm.run)()
    gemm.data.judge(gemm.d, gemm.expected)


@pytest.mark.gpu
@pytest.mark.process
def test_first_call_of_a_process_may_be_captured():
    in_new_process(first_call_in_a_capture)


class HeapStatistics(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def heap_bytes():
    statistics = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    statistics.restype = HeapStatistics
    gc.collect()
    return statistics().in_use


def assert_refusals_leak_nothing(gemm, words, **overrides):
    def refuse(count):
        for _ in range(count):
            try:
                gemm.run(**overrides)
            except RuntimeError:
                continue
            pytest.fail("the call was accepted")

    assert_refused(gemm, RuntimeError, words, overrides)
    refuse(200)
    before = heap_bytes()
    refuse(20_000)
    assert heap_bytes() - before < 20_000 * 16  # half of malloc's smallest block
    gemm.verify()


def test_refusing_float64_leaks_nothing(device):
    gemm = Gemm(device, 16, 16, 16, types=(BF16, BF16, FP32))
    assert_refusals_leak_nothing(gemm, ["a", "float64"], a=gemm.a.double(), b=gemm.b.double())


@pytest.mark.gpu
def test_a_rejection_by_cublaslt_leaks_nothing():
    gemm = Gemm(torch.device("cuda"), 16, 16, 16, types=(FP16,) * 3)
    words = ["no algorithm", "bfloat16", "float16"]
    assert_refusals_leak_nothing(gemm, words, a=gemm.a.to(BF16), b=gemm.b.to(BF16))


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (RuntimeError, ["a", "[M, K]"], lambda p: {"a": p.a[0]}),
        (RuntimeError, ["b", "int32"], lambda p: {"b": p.b.int()}),
        (RuntimeError, ["bfloat16", "float32"], lambda p: {"b": p.b.float()}),
        (RuntimeError, ["b looks transposed"], lambda p: {"b": p.b.T}),
        (RuntimeError, ["d", "[8, 24]"], lambda p: {"d": p.d[:4]}),
        (RuntimeError, ["c", "float32"], lambda p: {"c": p.d.float()}),
        (RuntimeError, ["a", "stride 2", "contiguous"], lambda p: {"a": p.a.repeat(1, 2)[:, ::2]}),
        (RuntimeError, ["b", "0", "contiguous"], lambda p: {"b": p.b[:1].expand(24, 16)}),
        (RuntimeError, ["d", "overlaps a"], lambda p: {"a": p.d[:, :16]}),
        (TypeError, ["a", "a tensor"], lambda p: {"a": (p.a, p.a)}),
        (TypeError, ["d", "None"], lambda p: {"d": None}),
    ],
)
def test_bad_arguments(device, error, words, change):
    gemm = Gemm(device, 8, 24, 16)
    assert_refused(gemm, error, words, change(gemm))


@pytest.mark.parametrize("shape", [(1, 1, 32), (130, 300, 160), (128, 64, 256), (3, 5, 0), (0, 5, 32)], ids=str)
@pytest.mark.parametrize(("dtype", "c"), [(FP32, None), (BF16, "separate"), (FP32, "d")])
def test_nvfp4_on_the_cpu(shape, dtype, c):
    Nvfp4Gemm(torch.device("cpu"), *shape, dtype, c).verify()


def test_nvfp4_takes_flat_e4m3_scales():
    gemm = Nvfp4Gemm(torch.device("cpu"), 130, 40, 96)
    gemm.a = gemm.a[0], gemm.a[1].flatten().view(FP8)
    gemm.verify()


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (RuntimeError, ["a", "multiple of 32"], lambda data, scales: (data[:, :8], scales)),
        (RuntimeError, ["a", "bfloat16", "int8"], lambda data, scales: (data.to(BF16), scales)),
        (RuntimeError, ["a", "contiguous"], lambda data, scales: (data.repeat(1, 2)[:, :32], scales)),
        (RuntimeError, ["a's scales", "[1, 1, 32, 4, 4]"], lambda data, scales: (data, scales.view(128, 4))),
        (RuntimeError, ["a's scales", "contiguous"], lambda data, scales: (data, scales.mT)),
        (RuntimeError, ["a's scale tensor", "float32"], lambda data, scales: (data, scales.float())),
        (TypeError, ["a's scales", "None"], lambda data, scales: (data, None)),
        (TypeError, ["a", "pair"], lambda data, scales: data),
    ],
)
def test_bad_nvfp4_operands(error, words, change):
    gemm = Nvfp4Gemm(torch.device("cpu"), 8, 24, 64)
    assert_refused(gemm, error, words, {"a": change(*gemm.a)})


@pytest.mark.gpu
def test_nvfp4_on_hopper_is_a_clear_error():
    gemm = Nvfp4Gemm(torch.device("cuda"), 128, 128, 64)
    with pytest.raises(RuntimeError, match=r"^cublaslt_nvfp4_gemm_nt: .*capability 9\.0.*Blackwell"):
        gemm.run()
    assert memory.is_poisoned(gemm.d)
