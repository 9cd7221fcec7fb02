"""Triton's kernels for Blackwell are exact on the simulator, and faults planted in them are reported."""

import direct
import pytest
import simulator
import torch
from edits import replace, without
from oracles import ORACLES, compile_oracle

from support.data import FP4_VALUES, ExactData, paired

DTYPES = {
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
MAP_TYPES = {torch.float32: 7, torch.bfloat16: 9, torch.float16: 6}  # the driver's numbers. Bytes are 0
PADDED_FP4 = 14
STEPS = 4  # more than any has stages

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


def make_operand(oracle, element, rows, data):
    """The tensor, its scales or None, and the values that they stand for."""
    shape = (rows, STEPS * oracle.k)
    if element == "e2m1":
        codes = torch.randint(16, shape, generator=data.generator, dtype=torch.uint8)
        stored, values = paired(codes), torch.tensor(FP4_VALUES)[codes.long()]
    else:
        stored = data.values(shape, DTYPES[element])
        stored, values = stored.T.contiguous() if oracle.mn_major else stored, stored.float()
    if not oracle.scale_block:
        return stored, None, values
    _, powers = data.quantized(shape, (1, oracle.scale_block))
    scales = powers.to(torch.float8_e4m3fn if oracle.scale_block == 16 else torch.float8_e8m0fnu).view(torch.uint8)
    if oracle.scales_in_atoms:  # scale s of row r is at byte 16 * (r % 32) + 4 * (r // 32) + s of its 128 x 4
        scales = scales.view(rows // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).reshape(1, rows // 128, -1, 2, 256)
    return stored, scales, values * powers.repeat_interleave(oracle.scale_block, 1)


def map_arguments(tensor, facts):
    shape = list(reversed(tensor.shape))
    shape[0] *= 2 if facts["fp4_padded"] else 1
    data_type = PADDED_FP4 if facts["fp4_padded"] else MAP_TYPES.get(tensor.dtype, 0)
    encoded = direct.tensor_map(tensor, data_type, shape, facts["block_size"][::-1], facts["swizzle"])
    return [encoded, *tensor.shape, *tensor.stride()]


def verify(oracle, **options):
    kernel = compile_oracle(oracle)
    assert "tcgen05.mma" in kernel.asm["ptx"]
    data = ExactData("cpu")
    a, a_scales, left = make_operand(oracle, oracle.a, 2 * oracle.m, data)
    b, b_scales, right = make_operand(oracle, oracle.b, 2 * oracle.n, data)
    d = torch.full((len(left), len(right)), torch.nan)
    tensors = [tensor for tensor in (a, b, d, a_scales, b_scales) if tensor is not None]
    facts = kernel.metadata
    with simulator.gpu("sm_100a", **options), simulator.in_device_memory(tensors):
        maps = [each for pair in zip(tensors, facts.tensordesc_meta, strict=True) for each in map_arguments(*pair)]
        direct.launch(
            kernel.asm["ptx"],
            facts.name,
            [*maps, STEPS, 0, 0],  # the last two are for scratch memory
            grid=(2 * oracle.ctas, 2, 1),
            threads=32 * facts.num_warps,
            cluster=oracle.ctas,
            shared_bytes=facts.shared,
        )
    data.judge(d, left.double() @ right.double().T)


@pytest.mark.parametrize("name", ORACLES)
def test_the_result_is_exact(name):
    for seed in (simulator.SEED, 4 * simulator.SEED + 3):
        verify(ORACLES[name], seed=seed)


FAULTS = {
    "no wait for a load": ("bf16", without("tcgen05.wait::ld"), "missing wait: .* tensor memory"),
    "no wait for a store": ("bf16", without("tcgen05.wait::st"), "missing wait: byte .* of tensor memory"),
    "no commit": ("bf16", without("tcgen05.commit"), "deadlock"),
    "no dealloc": ("bf16", without("tcgen05.dealloc"), "missing dealloc"),
    "an arrival in place of a commit": (
        "bf16",
        replace(r"tcgen05\.commit\S+", "mbarrier.arrive.shared::cta.b64 _,"),
        "missing wait",
    ),
    "too few columns": ("bf16", replace(r"(tcgen05\.alloc.*), 128;", r"\1, 64;"), "out of bounds"),
    "Hopper's descriptor": ("pair bf16", replace(str(0x40004040), str(0x40000040)), "bits 46 to 48"),
    "a commit that the peer does not get": ("pair bf16", replace(r"(commit.*), %rs\d+;", r"\1, 1;"), "deadlock"),
    "no copy of the scales": ("mxfp8", without("tcgen05.cp"), "elements are wrong"),
}


@pytest.mark.parametrize(("name", "edit", "report"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(name, edit, report):
    with pytest.raises((RuntimeError, AssertionError), match=report):
        verify(ORACLES[name], edit=edit)
