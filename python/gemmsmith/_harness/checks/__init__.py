"""What `selftest` checks: each operation against plain PyTorch in FP64, at sizes that leave partial tiles.

Every check ends by reading its error, so a kernel's fault is raised in the check that launched it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from gemmsmith._harness import cases, grouped_cases
from gemmsmith._harness.cases import ROW_BLOCK, WEIGHT_BLOCK
from gemmsmith._harness.checks import gemms, indexer, layers, scale_layouts
from gemmsmith._harness.checks.common import (
    ALIGNED,
    FEW_ROWS,
    FP4_SHAPES,
    GRADIENT,
    GROUP_SHAPES,
    GROUPS,
    MANY_ROWS,
    UNALIGNED,
    Result,
)
from gemmsmith._harness.operations import OPERATIONS, Gemm
from gemmsmith._harness.shapes import Shape

_LAYOUTS = ("nt", "nn", "tn", "tt")


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[torch.device], Result]


def every_check() -> list[Check]:
    """The checks, in the order in which they run."""
    checks = []

    def add(name: str, function: Callable[..., Result], *arguments: object) -> None:
        checks.append(Check(name, partial(function, *arguments)))

    for shape in (FEW_ROWS, MANY_ROWS, UNALIGNED):
        add(f"fp8_gemm_nt {shape}", gemms.bench_case, partial(cases.random_fp8_dense, shape))
        add(f"bf16_gemm_nt {shape}", gemms.bench_case, partial(cases.bf16_dense, shape))
    for kind, layout in itertools.product(("fp8", "bf16"), _LAYOUTS[1:]):
        add(f"{kind}_gemm_{layout} {ALIGNED}, with c", gemms.dense, kind, layout)
    for shape in (FEW_ROWS, MANY_ROWS):
        add(f"fp8_gemm_nt {shape}, weight gradient", gemms.bench_case, partial(cases.weight_gradient, shape))
        add(f"fp8_gemm_nt {shape}, packed scales", gemms.packed_scales, shape)
        add(f"fp8_gemm_nt_skip_head_mid {shape}", gemms.skip_head_mid, shape)
    for shape in FP4_SHAPES:
        add(f"fp8_fp4_gemm_nt {shape}, MXFP4 weights", gemms.bench_case, partial(cases.mxfp4_dense, shape))
        add(f"pack_weight, in a GEMM of {shape.m} rows", gemms.packed_weight, shape.m)
    add(f"fp8_fp4_gemm_nt {ALIGNED}, both MXFP4, scale bytes", gemms.mx, True)
    add(f"fp8_gemm_nt {ALIGNED}, both MXFP8, scale bytes", gemms.mx, False)
    for operation in OPERATIONS.values():
        if operation.grouped:
            build = grouped_cases.k_grouped if operation.gradient else grouped_cases.m_grouped
            for shape in (GRADIENT,) if operation.gradient else FP4_SHAPES if operation.fp4 else GROUP_SHAPES:
                gemm = Gemm(operation, shape, GROUPS)
                add(f"{operation.function} {shape}", gemms.bench_case, partial(build, gemm))
    for kind in ("fp8", "bf16"):
        add(f"m_grouped_{kind}_gemm_nn_contiguous, end offsets", gemms.end_offsets, kind)
    add("k_grouped_fp8_gemm_tn_contiguous", gemms.k_grouped_tn)
    for expression, batch in (("bhr,hdr->bhd", 5), ("bhd,hdr->bhr", 150), ("bmk,bnk->mn", 5)):
        add(f"einsum {expression}, b = {batch}", gemms.einsum, expression, batch)
    for batch in (5, 150):
        add(f"fp8_einsum bhr,hdr->bhd, b = {batch}", gemms.fp8_einsum, batch)
    add("batched_syrk", gemms.syrk)
    add("batched_symm", gemms.symm)
    add("fp8_mqa_logits, 32 heads", indexer.flat_logits, 32, torch.float32)
    add("fp8_fp4_mqa_logits, 64 heads, to BF16", indexer.flat_logits, 64, torch.bfloat16)
    add("fp8_paged_mqa_logits, next_n = 1", indexer.paged_logits, 1, torch.float32)
    add("fp8_fp4_paged_mqa_logits, next_n = 3, to BF16", indexer.paged_logits, 3, torch.bfloat16)
    for (kind, fp4, size), paged in itertools.product([("MXFP4", True, 8), ("MXFP8", False, 16)], (False, True)):
        prefix = "fp8_fp4_paged" if paged else "fp8_fp4"
        add(f"{prefix}_mqa_logits, {kind}", indexer.mx_logits, fp4, paged)
        add(f"{prefix}_sparse_mqa_logits, {kind}, blocks of {size}", indexer.sparse_logits, fp4, paged, size)
    for shape in (Shape(5, 24, 1168), Shape(333, 24, 400)):
        add(f"tf32_hc_prenorm_gemm {shape}", gemms.prenorm, shape)
    for kind, tokens in (("fp8", "few"), ("fp8", "many"), ("bf16", "few")):
        add(f"moe, {kind} weights, {tokens} tokens", layers.moe, kind, tokens)
    add("moe with gpt-oss's activation and biases", partial(layers.moe, is_gpt_oss=True), "fp8", "few")
    for activation, tokens in (
        ("swiglu", "few"),
        ("swiglu", "many"),
        ("geglu_tanh", "many"),
        ("situ", "few"),
        ("relu2", "few"),
    ):
        add(f"mlp, {activation}, {tokens} tokens", layers.mlp, activation, tokens)
    add("bf16_gemm_nt into FP8", layers.fp8_output)
    for block in (ROW_BLOCK, WEIGHT_BLOCK):
        add(f"quantize_with_transpose in blocks of {block[0]}x{block[1]}", layers.quantized_pairs, block)
    add("swiglu_quantize", layers.swiglu)
    add(f"linear {FEW_ROWS}", layers.linear, FEW_ROWS, False)
    for shape in (FEW_ROWS, MANY_ROWS):
        add(f"linear {shape}, with a residual", layers.linear, shape, True)
    add("grouped_mm and its gradients", layers.grouped_mm)
    add("get_mn_major_tma_aligned_tensor", scale_layouts.transposed_layout)
    add("get_mn_major_tma_aligned_packed_ue8m0_tensor", scale_layouts.packed_layout)
    add("get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", scale_layouts.k_grouped_layout)
    add("transform_sf_into_required_layout", scale_layouts.required_layout)
    for layout in _LAYOUTS:
        add(f"cublaslt_gemm_{layout} {ALIGNED}, with c", gemms.dense, "cublaslt", layout)
    add("cublaslt_nvfp4_gemm_nt", gemms.nvfp4)
    add(f"fp8_gemm_nt {FEW_ROWS}, CUDA graph replay", gemms.graph_replay)  # last, as a failed capture may not end
    return checks
