"""GEMMs for Blackwell from another compiler: Triton chooses every instruction, descriptor and layout, with no GPU.

Each computes d = a @ b.T in FP32, with one tile for each CTA or pair. If the simulator gets them right, it reads those
encodings as Triton does.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma

# Triton's name for each element, and its bits. FP4 comes in bytes, with the lower K in the lower half.
ELEMENTS = {
    "tf32": ("fp32", 32),
    "bf16": ("bf16", 16),
    "f16": ("fp16", 16),
    "e4m3": ("fp8e4nv", 8),
    "e5m2": ("fp8e5", 8),
    "e2m1": ("u8", 4),
}


@dataclass(frozen=True)
class Oracle:
    a: str
    b: str
    m: int  # these three are the tile
    n: int
    k: int
    scale_block: int = 0  # 32 has UE8M0 scales, and 16 has E4M3
    mn_major: bool = False
    specialized: bool = False  # warps have roles
    load: str = ""  # a shape of tcgen05.ld. With one, the kernel is written in Gluon, where that can be chosen
    ctas: int = 1

    @property
    def scales_in_atoms(self):
        """As `tcgen05.cp` wants them. Otherwise they are row-major, and reach tensor memory through registers."""
        return self.n >= 128


ORACLES = {
    "bf16": Oracle("bf16", "bf16", 128, 128, 64),
    "bf16 with 64 rows": Oracle("bf16", "bf16", 64, 64, 64),
    "bf16 with a 64-byte swizzle": Oracle("bf16", "bf16", 128, 16, 32),
    "bf16 mn-major": Oracle("bf16", "bf16", 128, 128, 64, mn_major=True),
    "bf16 warp-specialised": Oracle("bf16", "bf16", 128, 128, 64, specialized=True),
    "bf16 loaded as 16x256b": Oracle("bf16", "bf16", 128, 128, 64, load="16x256b"),
    "f16 with a 32-byte swizzle": Oracle("f16", "f16", 128, 32, 16),
    "tf32": Oracle("tf32", "tf32", 128, 64, 32),
    "fp8": Oracle("e4m3", "e4m3", 128, 128, 128),
    "fp8 mn-major": Oracle("e4m3", "e4m3", 128, 128, 128, mn_major=True),
    "e5m2 by e4m3": Oracle("e5m2", "e4m3", 128, 32, 128),
    "mxfp8": Oracle("e4m3", "e4m3", 128, 128, 128, 32),
    "mxfp8 with 256 columns": Oracle("e4m3", "e4m3", 128, 256, 128, 32),
    "mxfp8 with 64 columns": Oracle("e4m3", "e4m3", 128, 64, 512, 32),
    "mxfp8 by mxfp4": Oracle("e4m3", "e2m1", 128, 128, 128, 32),
    "mxfp4 by mxfp8": Oracle("e2m1", "e4m3", 128, 128, 128, 32),
    "mxfp4 by mxfp8 with 16 columns": Oracle("e2m1", "e4m3", 128, 16, 512, 32),
    "mxfp4": Oracle("e2m1", "e2m1", 128, 128, 256, 32),
    "nvfp4": Oracle("e2m1", "e2m1", 128, 128, 256, 16),
    "pair bf16": Oracle("bf16", "bf16", 256, 128, 64, load="32x32b", ctas=2),
    "pair bf16 with 128 rows": Oracle("bf16", "bf16", 128, 128, 64, load="32x32b", ctas=2),
    "pair mxfp8": Oracle("e4m3", "e4m3", 256, 256, 128, 32, load="32x32b", ctas=2),
    "pair mxfp8 by mxfp4": Oracle("e4m3", "e2m1", 256, 128, 128, 32, load="32x32b", ctas=2),
}


@triton.jit
def _block(tensor, tile, step, MN_MAJOR: tl.constexpr = False):
    """One block of an operand or of its scales, as [rows, K]."""
    if MN_MAJOR:
        return tensor.load([step * tensor.block_shape[0], tile * tensor.block_shape[1]]).T
    elif len(tensor.block_shape) == 2:
        return tensor.load([tile * tensor.block_shape[0], step * tensor.block_shape[1]])
    else:
        DOWN: tl.constexpr = tensor.block_shape[1]
        ACROSS: tl.constexpr = tensor.block_shape[2]
        atoms = tensor.load([0, tile * DOWN, step * ACROSS, 0, 0])
        return atoms.reshape(DOWN, ACROSS, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(128 * DOWN, 4 * ACROSS)


@triton.jit
def _triton_gemm(
    a, b, d, a_scales, b_scales, steps, A: tl.constexpr, B: tl.constexpr, MN_MAJOR: tl.constexpr, ROLES: tl.constexpr
):
    row, column = tl.program_id(0), tl.program_id(1)
    sums = tl.zeros(d.block_shape, tl.float32)
    for step in tl.range(steps, warp_specialize=ROLES):
        left, right = _block(a, row, step, MN_MAJOR), _block(b, column, step, MN_MAJOR).T
        if a_scales is None:
            sums = tl.dot(left, right, sums)
        else:
            sums = tl.dot_scaled(left, _block(a_scales, row, step), A, right, _block(b_scales, column, step), B, sums)
    d.store([row * d.block_shape[0], column * d.block_shape[1]], sums)


@gluon.jit
def _stage_for(tensor):
    return gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)


@gluon.jit
def _to_tensor_memory(stage, ROWS: gl.constexpr, SPLIT: gl.constexpr):
    target = blackwell.allocate_tensor_memory(gl.uint8, [ROWS, 4], blackwell.TensorMemoryScalesLayout([[SPLIT, 0]]))
    blackwell.tcgen05_copy(
        stage.reshape((ROWS // 128, 1, 32, 4, 4)).permute((0, 3, 2, 1, 4)).reshape((ROWS, 4)), target
    )
    return target


@gluon.jit
def _gluon_gemm(
    a, b, d, a_scales, b_scales, steps, A: gl.constexpr, B: gl.constexpr, LAYOUT: gl.constexpr, LOAD: gl.constexpr
):
    """It has one stage, which it loads and then multiplies."""
    M: gl.constexpr = d.block_shape[0]
    N: gl.constexpr = d.block_shape[1]
    row, column = gl.program_id(0), gl.program_id(1)
    loaded, multiplied = mbarrier.allocate_mbarrier(two_ctas=LAYOUT.two_ctas), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, count=1)
    mbarrier.init(multiplied, count=1)
    sums = blackwell.allocate_tensor_memory(gl.float32, [M, N], LAYOUT)
    left, right = _stage_for(a), _stage_for(b)
    if a_scales is not None:
        left_scales, right_scales = _stage_for(a_scales), _stage_for(b_scales)
    SCALE_BYTES: gl.constexpr = 0 if a_scales is None else a_scales.nbytes_per_cta + b_scales.nbytes_per_cta
    for step in range(steps):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta + SCALE_BYTES)
        tma.async_load(a, [row * M, step * a.block_shape[1]], loaded, left)
        tma.async_load(b, [column * N, step * b.block_shape[1]], loaded, right)
        if a_scales is not None:
            tma.async_load(a_scales, [0, row * (M // 128), step, 0, 0], loaded, left_scales)
            tma.async_load(b_scales, [0, column * (N // 128), step, 0, 0], loaded, right_scales, multicast=True)
        mbarrier.wait(loaded, step % 2)
        if a_scales is None:
            blackwell.tcgen05_mma(left, right.permute((1, 0)), sums, use_acc=step > 0)
        else:
            of_a, of_b = _to_tensor_memory(left_scales, M, 1), _to_tensor_memory(right_scales, N, 0)
            blackwell.tcgen05_mma_scaled(left, right.permute((1, 0)), sums, of_a, of_b, A, B, use_acc=step > 0)
        blackwell.tcgen05_commit(multiplied)
        mbarrier.wait(multiplied, step % 2)
    values = sums.load(sums.get_reg_layout(instr_variant=LOAD))
    staged = gl.allocate_shared_memory(gl.float32, [M, N], d.layout, values)
    blackwell.fence_async_shared()
    tma.async_store(d, [row * M, column * N], staged)
    tma.store_wait(0)


def _tensor_maps(oracle):
    """The element, box and Gluon layout of each."""
    by_rows = [[1, 0]] if oracle.ctas == 2 else []
    maps = {}
    for name, element, rows in (("a", oracle.a, oracle.m), ("b", oracle.b, oracle.n)):
        dtype, bits = ELEMENTS[element]
        box = [rows, oracle.k * min(bits, 8) // 8]
        layout = gl.NVMMASharedLayout(128, max(bits, 8), fp4_padded=bits == 4, cga_layout=by_rows)
        maps[name] = dtype, box[::-1] if oracle.mn_major else box, layout
    maps["d"] = "fp32", [oracle.m, oracle.n], gl.NVMMASharedLayout(128, 32, cga_layout=by_rows)
    for name, rows, is_split in (("a_scales", oracle.m, 1), ("b_scales", oracle.n, 0)) if oracle.scale_block else ():
        count = oracle.k // oracle.scale_block
        box = [1, rows // 128, count // 4, 2, 256] if oracle.scales_in_atoms else [rows, count]
        layout = gl.NVMMASharedLayout(0, 8, rank=5, cga_layout=[[0, is_split, 0, 0, 0]])
        maps[name] = "fp8e4nv" if oracle.scale_block == 16 else "u8", box, layout
    return maps


@functools.cache
def compile_oracle(oracle):
    """Triton's compiled kernel. Its parameters are the maps of a, b, d and any scales, and the steps along K."""
    types = {"steps": "i32"}
    for name, (dtype, box, layout) in _tensor_maps(oracle).items():
        types[name] = f"tensordesc<{dtype}{str(box).replace(' ', '')}{f',{layout!r}' if oracle.load else ''}>"
    constants = {"A": oracle.a, "B": oracle.b} | ({} if oracle.scale_block else {"a_scales": None, "b_scales": None})
    if oracle.load:
        is_pair = oracle.ctas == 2
        tile = (oracle.m // oracle.ctas, oracle.n)
        layout = blackwell.TensorMemoryLayout(tile, 1, cga_layout=[[1, 0]] if is_pair else [], two_ctas=is_pair)
        source, kernel, constants = GluonASTSource, _gluon_gemm, constants | {"LAYOUT": layout, "LOAD": oracle.load}
    else:
        source, kernel = ASTSource, _triton_gemm
        constants |= {"MN_MAJOR": oracle.mn_major, "ROLES": oracle.specialized}
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    options = {"num_warps": 4, "num_stages": 2 if oracle.k > 256 else 3, "num_ctas": oracle.ctas}
    return triton.compile(source(kernel, signature, constants), GPUTarget("cuda", 100, 32), options)
