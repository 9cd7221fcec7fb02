"""Every operation repeats its bits, on any stream and in graphs. Deterministic mode promises more."""

import pytest
import torch

import gemmsmith
from support.data import BF16, FP8, RandomData, each_part, parts
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, MaskedGemm
from support.limits import each_sm_limit
from support.memory import bits, poison
from support.operations import OPERATIONS, every_operation
from support.streams import capture, side_stream, stall, synchronize

# K is long and N is short, so that outside deterministic mode small batches would be split along K.
ROWS, N, K = 600, 200, 4240


@every_operation
def test_bits_repeat_with_and_without_pdl(device, make):
    gemm = make(device, data=RandomData)
    gemm.verify()
    first = gemm.d.clone()
    for repeat in range(6):
        gemmsmith.set_pdl(repeat % 2 == 0)
        gemm.reset()
        gemm.run()
        assert torch.equal(bits(gemm.d), bits(first))


@every_operation
def test_two_streams_eagerly_and_in_graphs(device, make):
    rounds = 64 if device.type == "cuda" else 2  # the CPU has no streams
    gemms = [make(device, seed=seed) for seed in (0, 1)]
    for gemm in gemms:
        gemm.verify()
    right = [bits(gemm.d).clone() for gemm in gemms]

    def interleave(steps):
        results = [first.new_empty(rounds, *first.shape) for first in right]
        stall(device)
        streams = [side_stream(device) for _ in steps]
        for turn in range(rounds):
            for stream, step, gemm, result in zip(streams, steps, gemms, results, strict=True):
                with stream():
                    gemm.reset()
                    step()
                    result[turn].copy_(bits(gemm.d))
        synchronize(device)
        for gemm, first, result in zip(gemms, right, results, strict=True):
            assert (result == first).all()
            gemm.arena.check()

    interleave([gemm.run for gemm in gemms])
    interleave([capture(device, gemm.run) for gemm in gemms])


@pytest.mark.parametrize("name", ["layout", "a"])
@pytest.mark.parametrize("grouping", ["contiguous", "psum", "masked", "k-grouped nt", "k-grouped tn"])
def test_input_written_just_before_a_grouped_call(device, grouping, name):
    gemm = OPERATIONS["fp8 contiguous nt" if grouping == "contiguous" else f"fp8 {grouping}"](device)
    tensor = bits(gemm.inputs[name])
    values = tensor.clone()
    for _ in range(2):  # the first may stop to load a kernel, which hides a race
        gemm.reset()
        poison(tensor)
        stall(device)
        tensor.copy_(values)
        gemm.run()
        gemm.check()


@every_operation
def test_deterministic_mode_gives_the_same_bits_at_every_sm_limit(device, make):
    gemm = make(device, data=RandomData)
    gemmsmith.use_deterministic_algorithms(True)
    gemm.verify()
    first = gemm.d.clone()
    for limit in each_sm_limit(device):
        gemm.reset()
        gemm.run()
        assert torch.equal(bits(gemm.d), bits(first)), f"with a limit of {limit} SMs"


@pytest.fixture(params=[FP8, BF16], ids=str)
def whole_batch(request, device):
    """A dense GEMM in deterministic mode. Its FP32 output shows any change in the order of the sums."""
    gemmsmith.use_deterministic_algorithms(True)
    gemm = DenseGemm(device, ROWS, N, K, operands=request.param, dtype=torch.float32, data=RandomData)
    gemm.verify()
    return gemm


def copy_into(operand, place, source, rows=slice(None)):
    for target, tensor in zip(parts(operand), parts(source), strict=True):
        bits(target)[place] = bits(tensor)[rows]


def test_deterministic_row_has_the_same_bits_in_any_batch(device, whole_batch):
    for limit in each_sm_limit(device, [1, 57]):
        for first, count in [(0, 1), (599, 1), (3, 8), (11, 30), (100, 64), (7, 128), (250, 257)]:
            rows = slice(first, first + count)
            d = torch.full_like(whole_batch.d[rows], torch.nan)
            whole_batch.run(a=each_part(whole_batch.a, lambda tensor, rows=rows: tensor[rows]), d=d)
            assert torch.equal(bits(d), bits(whole_batch.d[rows])), f"{count} rows with a limit of {limit} SMs"


@pytest.mark.parametrize("count", [5, 300])
def test_deterministic_row_has_the_same_bits_in_every_grouping(device, whole_batch, count):
    options = {"operands": parts(whole_batch.a)[0].dtype, "dtype": torch.float32, "data": RandomData, "seed": 1}
    in_second_group = [
        (ContiguousGemm(device, [3, count], N, K, **options), slice(128, 128 + count)),
        (ContiguousGemm(device, [3, count], N, K, **options, psum=True, alignment=16), slice(16, 16 + count)),
        (MaskedGemm(device, [3, count], count + 4, N, K, **options), (1, slice(count))),
    ]
    rows = slice(41, 41 + count)
    for gemm, place in in_second_group:
        copy_into(gemm.a, place, whole_batch.a, rows)
        copy_into(gemm.b, 1, whole_batch.b)
        for limit in each_sm_limit(device, [3]):
            gemm.reset()
            gemm.run()
            assert torch.equal(bits(gemm.d[place]), bits(whole_batch.d[rows])), f"{gemm.name}, limit of {limit} SMs"
