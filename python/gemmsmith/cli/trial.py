"""The process that `certify.py` starts. It checks every sm100 kernel on GPU 0, and then times a few GEMMs.

It says what it is about to do, since a fault or a hang may leave it no chance afterwards.
"""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

import gemmsmith
from gemmsmith._ffi import tools, tuning
from gemmsmith._harness import cases, grouped_cases
from gemmsmith._harness.cases import MX_ROW_BLOCK, ROW_BLOCK, Case
from gemmsmith._harness.checks import Check, gemms
from gemmsmith._harness.checks.common import GRADIENT, GROUPS, UNALIGNED, Result, compare, powers_of_two
from gemmsmith._harness.operations import OPERATIONS, Gemm
from gemmsmith._harness.shapes import Shape
from gemmsmith._harness.timing import Operands, time_calls

# Tiles are partial, and K is longer than the ring of stages. FP4 needs whole blocks of K.
_WHOLE_BLOCKS = Shape(300, 328, 1664)
_CUT_BLOCK = Shape(300, 328, 1616)
_TIMED = (Shape(16, 4096, 7168), Shape(4096, 4096, 7168))
_FEW_SMS = 2  # so that each CTA gets many tiles

Block = tuple[int, int]


class WrongResultError(Exception):
    pass


def every_check() -> Iterator[Check]:
    """Each makes one GEMM call, so that it can be run with every plan."""
    builders: dict[str, Callable[[torch.device], Case]] = {
        "BF16": partial(cases.bf16_dense, _CUT_BLOCK),
        "FP8": partial(cases.random_fp8_dense, _CUT_BLOCK),
        "FP8, unaligned": partial(cases.random_fp8_dense, UNALIGNED),
        "FP8, weight gradient": partial(cases.weight_gradient, _CUT_BLOCK),
        "FP8 with UE8M0 scales": partial(_ue8m0_case, _CUT_BLOCK, ROW_BLOCK, ROW_BLOCK, False),
        "MXFP8": partial(_ue8m0_case, _CUT_BLOCK, MX_ROW_BLOCK, MX_ROW_BLOCK, False),
        "MXFP4 with UE8M0 scales": partial(_ue8m0_case, _WHOLE_BLOCKS, ROW_BLOCK, MX_ROW_BLOCK, True),
        "MXFP4 with FP32 scales": partial(cases.mxfp4_dense, _WHOLE_BLOCKS),
    }
    for name, operation in OPERATIONS.items():
        if operation.grouped:
            build = grouped_cases.k_grouped if operation.gradient else grouped_cases.m_grouped
            shape = GRADIENT if operation.gradient else Shape(150, 328, 384)
            builders[name] = partial(build, Gemm(operation, shape, GROUPS))
    for name, builder in builders.items():
        yield Check(name, partial(gemms.bench_case, builder))
    for layout in ("nn", "tn", "tt"):
        yield Check(f"BF16 {layout}, with c", partial(gemms.dense, "bf16", layout))
    yield Check("FP16, with a bias", _fp16)
    yield Check("E5M2 by E4M3", _e5m2)
    yield Check("end offsets", partial(gemms.end_offsets, "fp8"))
    yield Check("batch", partial(gemms.fp8_einsum, 150))


def run_every_plan(check: Check, device: torch.device) -> set[str]:
    """Returns the names of the kernels that it ran."""
    names = set()
    for sms in (0, _FEW_SMS):
        gemmsmith.set_num_sms(sms)
        plans = tuning.candidates(lambda: check.run(device))
        tuning.compile_all(plans)
        for plan in plans:
            _tell(step=f"{check.name} on {plan.kernel_name} ({plan.fields})")
            with tuning.forced(plan.fields):
                _require(check.run(device))
            names.add(plan.kernel_name)
    gemmsmith.set_num_sms(0)
    return names


def measure(device: torch.device, shapes: tuple[Shape, ...] = _TIMED) -> dict[str, float]:
    """Microseconds for a GEMM of each mainloop, with few rows and with many. Their results are checked too."""
    builders: dict[str, Callable[[Shape, torch.device], Case]] = {
        "BF16": cases.bf16_dense,
        "FP8": cases.random_fp8_dense,
        "FP8, UE8M0": lambda shape, device: _ue8m0_case(shape, ROW_BLOCK, ROW_BLOCK, False, device),
        "MXFP4": cases.mxfp4_dense,
    }
    times: dict[str, float] = {}
    for kind, build in builders.items():
        for shape in shapes:
            name = f"{kind} {shape}"
            _tell(step=name)
            case = build(shape, device)
            case.call(case.operands)
            _require((case.error(case.operands), case.tolerance))
            times |= time_calls({name: case.call}, case.operands)
    return times


def main() -> None:
    device = torch.device("cuda", 0)
    try:
        gemmsmith.use_deterministic_algorithms(False)  # which would leave split-K unchecked
        if tools.gpus()[0].backend == "sm100":
            for check in every_check():
                _tell(step=check.name)
                run_every_plan(check, device)
        _tell(times=measure(device))
    except Exception as failure:
        first_line = str(failure).strip().partition("\n")[0]  # PyTorch appends advice and a backtrace
        _tell(problem=f"{type(failure).__name__}: {first_line}", out_of_memory="out of memory" in first_line)


def _tell(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _require(result: Result) -> None:
    error, limit = result
    if not error <= limit:
        raise WrongResultError(f"error {error:.1e}, limit {limit:g}")


def _ue8m0_case(shape: Shape, a_block: Block, b_block: Block, fp4: bool, device: torch.device) -> Case:
    m, n, k = shape
    data = cases.RandomData(device, fp8=False)

    def operand(rows: int, block: Block, fp4: bool) -> cases.Operand:
        sizes = powers_of_two(device, rows, math.ceil(k / block[1])).repeat_interleave(block[1], 1)[:, :k]
        pair = gemmsmith.quantize(data.addend((rows, k)) * sizes, block, ue8m0=True, fp4=fp4, packed_scales=True)
        return cases.Operand(*pair, block)

    a, b = operand(m, a_block, False), operand(n, b_block, fp4)

    def call(o: Operands) -> None:
        gemmsmith.fp8_gemm_nt(
            (o["a"], o["a_scales"]), (o["b"], o["b_scales"]), o["d"], recipe_a=a_block, recipe_b=b_block
        )

    return Case(
        operation="fp8_gemm_nt",
        operands={**a.named("a"), **b.named("b"), "d": cases.nan_output(device, m, n)},
        call=call,
        error=lambda o: cases.gemm_error(o["d"], a.values(), b.values()),
        tolerance=cases.TOLERANCE_16_BIT,
        flops=2 * m * n * k,
        bytes=a.nbytes() + b.nbytes() + 2 * m * n,
        arithmetic="FP8",
        baselines=(),
    )


def _fp16(device: torch.device) -> Result:
    m, n, k = GRADIENT
    data = cases.RandomData(device, fp8=False)
    a, b, bias = (data.addend(shape).half() for shape in ((m, k), (n, k), (n,)))
    d = cases.nan_output(device, m, n, dtype=torch.float16)
    gemmsmith.bf16_gemm_nt(a, b, d, bias=bias)
    return compare(d, a.double() @ b.double().T + bias.double())


def _e5m2(device: torch.device) -> Result:
    m, n, k = GRADIENT
    data = cases.RandomData(device, fp8=True)
    a, b = data.operand((m, k)), data.operand((n, k), cases.WEIGHT_BLOCK)
    a = cases.Operand(a.data.float().to(torch.float8_e5m2), a.scales, a.block)
    d = cases.nan_output(device, m, n)
    gemmsmith.fp8_gemm_nt(a.pair(), b.pair(), d)
    return compare(d, a.values().double() @ b.values().double().T)


if __name__ == "__main__":
    main()
