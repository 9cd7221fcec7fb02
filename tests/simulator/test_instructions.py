"""Single instructions against Python's integers and PyTorch's floats, for edge values and seeded ones."""

import random
import struct

import direct
import pytest
import simulator
import torch

COUNT = 256
EDGES = [0, 1, 31, 32, 33, 0xFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
REALS = [0.0, -0.0, 0.5, 1.5, -2.5, 448.0, 465.0, 65520.0, 2**-10, 3 * 2**-25, 1e-40, 3e9, -3e9, torch.inf, torch.nan]
# Each thread loads a, b and c, and stores d. The other registers are spare.
KERNEL = """
.target sm_90a
.entry test(.param .u64 data) {
    .reg .b32 a, b, c, d;
    .reg .b16 h;
    .reg .b64 address, wide;
    .reg .pred p;
    ld.param.u64 address, [data];
    mad.wide.u32 address, %tid.x, 16, address;
    ld.global.v4.b32 {a, b, c, d}, [address];
    INSTRUCTIONS;
    st.global.b32 [address+12], d;
}"""


def run(instructions, operands):
    data = torch.cat([operands.view(torch.int32), torch.zeros(COUNT, 1, dtype=torch.int32)], 1)
    with simulator.gpu():
        direct.launch(KERNEL.replace("INSTRUCTIONS", instructions), "test", [data], threads=COUNT)
    return data[:, 3].contiguous()


def words():
    draw = random.Random(0)
    values = [draw.choice([draw.choice(EDGES), draw.getrandbits(32), draw.randrange(40)]) for _ in range(3 * COUNT)]
    return torch.tensor(values).view(COUNT, 3)


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def bytes_of(word, code="4B"):
    return struct.unpack(code, struct.pack("I", word))


def large_lanes(values):
    return sum(1 << lane for lane, value in enumerate(values) if value >= 99)


INTEGERS = {
    "mul.hi.s32 d, a, b": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mad.hi.u32 d, a, b, c": lambda a, b, c: (a * b >> 32) + c,
    "mov.b64 wide, {a, b}; mul.hi.s64 wide, wide, -7; mov.b64 {d, _}, wide": (
        lambda a, b, c: signed(b << 32 | a, 64) * -7 >> 64
    ),
    "or.b32 b, b, 1; div.s32 d, a, b": lambda a, b, c: int(signed(a) / signed(b | 1)),
    "or.b32 b, b, 1; rem.u32 d, a, b": lambda a, b, c: a % (b | 1),
    "abs.s32 d, a": lambda a, b, c: abs(signed(a)),
    "max.s16x2.relu d, a, b": lambda a, b, c: sum(max(signed(a >> i, 16), signed(b >> i, 16), 0) << i for i in (0, 16)),
    "shl.b32 d, a, b": lambda a, b, c: a << min(b, 32),
    "shr.s32 d, a, b": lambda a, b, c: signed(a) >> min(b, 32),
    "shf.l.wrap.b32 d, a, b, c": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 d, a, b, c": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "bfe.s32 d, a, b, 5": lambda a, b, c: signed(signed(a) >> b % 256, 5),
    "bfi.b32 d, a, b, 28, 8": lambda a, b, c: a << 28 | b % 2**28,
    "popc.b32 d, a": lambda a, b, c: a.bit_count(),
    "clz.b32 d, a": lambda a, b, c: 32 - a.bit_length(),
    "bfind.shiftamt.u32 d, a": lambda a, b, c: 32 - a.bit_length() if a else -1,
    "brev.b32 d, a": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "lop3.b32 d, a, b, c, 0xca": lambda a, b, c: a & b | ~a & c,
    "dp4a.s32.u32 d, a, b, c": lambda a, b, c: c + sum(map(int.__mul__, bytes_of(a, "4b"), bytes_of(b))),
    "cvt.sat.s8.s32 d, a": lambda a, b, c: min(max(signed(a), -128), 127),
    "setp.hi.u32 p, a, b; set.lt.xor.u32.s32 d, a, c, !p": lambda a, b, c: -((signed(a) < signed(c)) ^ (a <= b)),
    "atom.global.inc.u32 d, [address], b; ld.global.b32 d, [address]": lambda a, b, c: 0 if a >= b else a + 1,
    "red.global.dec.u32 [address], b; ld.global.b32 d, [address]": lambda a, b, c: b if a == 0 or a > b else a - 1,
    "atom.global.cas.b32 d, [address], b, c; ld.global.b32 d, [address]": lambda a, b, c: c if a == b else a,
}

# These take the warp's values of a, and the lane.
COLLECTIVES = {
    "shfl.sync.up.b32 d, a, 3, 0x1800, -1": lambda a, lane: a[lane - 3 if lane % 8 >= 3 else lane],
    "shfl.sync.down.b32 d, a, 5, 0x101f, -1": lambda a, lane: a[lane + 5 if lane % 16 < 11 else lane],
    "shfl.sync.idx.b32 d, a, 2, 0x1c1f, -1": lambda a, lane: a[lane // 4 * 4 + 2],
    "redux.sync.add.u32 d, a, -1": lambda a, lane: sum(a),
    "redux.sync.min.s32 d, a, -1": lambda a, lane: min(map(signed, a)),
    "match.any.sync.b32 d, a, -1": lambda a, lane: sum(1 << i for i in range(32) if a[i] == a[lane]),
    "setp.lt.u32 p, a, 99; vote.sync.ballot.b32 d, !p, -1": lambda a, lane: large_lanes(a),
    "setp.lt.u32 p, a, 99; @p bra END; activemask.b32 d; END: ": (lambda a, lane: large_lanes(a) * (a[lane] >= 99)),
}


def toward_zero(exact):
    rounded = exact.float()
    return torch.where(rounded.abs() > exact.abs(), rounded.nextafter(torch.zeros(())), rounded)


def to_fp8(values, dtype):
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()


FLOATS = {
    "mul.rz.f32 d, a, b": lambda a, b, c: toward_zero(a.double() * b),
    "fma.rn.sat.f32 d, a, b, c": lambda a, b, c: (a.double() * b + c).float().nan_to_num(0).clamp(0, 1),
    "div.rn.f32 d, a, b": lambda a, b, c: a / b,
    "max.f32 d, a, b": lambda a, b, c: a.fmax(b),
    "min.NaN.f32 d, a, b": lambda a, b, c: a.minimum(b),
    "tanh.approx.f32 d, a": lambda a, b, c: a.double().tanh().float(),
    "rcp.approx.ftz.f32 d, a": lambda a, b, c: 1 / torch.where(a.abs() < 2**-126, a * 0, a),
    "setp.geu.f32 p, a, b; selp.f32 d, a, c, p": lambda a, b, c: torch.where(a < b, c, a),
    "cvt.rmi.f32.f32 d, a": lambda a, b, c: a.floor(),
    "cvt.rni.s32.f32 d, a; cvt.rn.f32.s32 d, d": lambda a, b, c: a.nan_to_num(0).round().clamp(-(2**31), 2**31),
    "cvt.rn.f16.f32 h, a; cvt.f32.f16 d, h": lambda a, b, c: a.half().float(),
    "cvt.rn.bf16x2.f32 d, a, b; mul.rn.bf16x2 d, d, d; and.b32 d, d, 0xffff0000": (
        lambda a, b, c: a.bfloat16().square().float()
    ),
    **{
        f"cvt.rn.satfinite.{name}x2.f32 h, a, b; cvt.rn.f16x2.{name}x2 d, h; mov.b32 {{h, _}}, d; cvt.f32.f16 d, h": (
            lambda a, b, c, dtype=dtype: to_fp8(b, dtype)
        )
        for name, dtype in (("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2))
    },
}


@pytest.mark.parametrize("instructions", INTEGERS)
def test_integers(instructions):
    expected = [signed(INTEGERS[instructions](*operands)) for operands in words().tolist()]
    assert run(instructions, words().int()).tolist() == expected


@pytest.mark.parametrize("instructions", COLLECTIVES)
def test_collectives(instructions):
    warps = words()[:, 0].view(-1, 32).tolist()
    expected = [signed(COLLECTIVES[instructions](warp, lane)) for warp in warps for lane in range(32)]
    assert run(instructions, words().int()).tolist() == expected


@pytest.mark.parametrize("instructions", FLOATS)
def test_floats(instructions):
    draw = random.Random(0)
    values = [
        draw.choice([draw.choice(REALS), draw.gauss(0, 1) * 4.0 ** draw.randint(-6, 6)]) for _ in range(3 * COUNT)
    ]
    operands = torch.tensor(values).view(COUNT, 3)
    result = run(instructions, operands).view(torch.float32)
    torch.testing.assert_close(result, FLOATS[instructions](*operands.T), rtol=0, atol=0, equal_nan=True)
