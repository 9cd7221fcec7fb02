"""One small call of every public tensor function, as `(name, arguments, keywords)`."""

import torch

import gemmsmith
from support.data import A_BLOCK, B_BLOCK, BF16, FP8, ExactData, transposed

M, N, K, GROUPS = 6, 32, 256, 2


class Samples:
    """Each method yields the calls of one family. The same device and seed always give the same values."""

    def __init__(self, device, seed=0):
        self.device = torch.device(device)
        self.data = ExactData(device, seed)

    def __iter__(self):
        for family in (self.dense, self.grouped, self.batched, self.indexer, self.scale_layouts, self.quantizers):
            yield from family()

    def plain(self, *shape, dtype=BF16):
        return self.data.values(shape, dtype)

    def rows(self, *shape):
        return self.data.quantized(shape, A_BLOCK)

    def blocks(self, *shape):
        return self.data.quantized(shape, B_BLOCK)

    def integers(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def dense(self):
        for form in ("nt", "nn", "tn", "tt"):
            for kind in ("fp8", "bf16", "cublaslt"):
                a, b = (self.rows(M, K), self.blocks(N, K)) if kind == "fp8" else (self.plain(M, K), self.plain(N, K))
                operands = (transposed(a) if form[0] == "t" else a, transposed(b) if form[1] == "n" else b)
                options = {} if kind == "cublaslt" else {"alpha": 0.5, "bias": self.plain(N)}
                yield f"{kind}_gemm_{form}", (*operands, self.plain(M, N)), options
        if self.device.type == "cpu":  # of GPUs, it needs a Blackwell
            scales = self.plain(1, 1, 32, 4, 4, dtype=FP8).view(torch.uint8) & 127
            a, b = ((self.plain(rows, 32, dtype=torch.int8).view(torch.uint8), scales) for rows in (M, N))
            yield "cublaslt_nvfp4_gemm_nt", (a, b, self.plain(M, N)), {}
        outputs = (self.plain(M, N, dtype=torch.float32), self.plain(M, dtype=torch.float32))
        yield "tf32_hc_prenorm_gemm", (self.plain(M, K), self.plain(N, K, dtype=torch.float32), *outputs), {}

    def grouped(self):
        for kind, left, right in (("fp8", self.rows, self.blocks), ("bf16", self.plain, self.plain)):
            b = right(GROUPS, N, K)
            layout = self.integers(0, 0, -1, 1, 1, 1)
            yield f"m_grouped_{kind}_gemm_nt_contiguous", (left(M, K), b, self.plain(M, N), layout), {}
            yield f"m_grouped_{kind}_gemm_nn_contiguous", (left(M, K), transposed(b), self.plain(M, N), layout), {}
            masked = (left(GROUPS, M, K), b, self.plain(GROUPS, M, N), self.integers(2, 5), 4)
            yield f"m_grouped_{kind}_gemm_nt_masked", masked, {}

        def output():
            return self.plain(GROUPS, N, N, dtype=torch.float32), [128, 128], self.integers(128, 128)

        a, b = self.rows(N, K), self.rows(N, K)
        yield "k_grouped_fp8_gemm_tn_contiguous", (transposed(a), transposed(b), *output()), {}
        yield "k_grouped_fp8_gemm_nt_contiguous", ((a[0].flatten(), a[1]), (b[0].flatten(), b[1]), *output()), {}
        yield "k_grouped_bf16_gemm_tn_contiguous", (self.plain(K, N), self.plain(K, N), *output()), {}

    def batched(self):
        yield "einsum", ("bhr,hdr->bhd", self.plain(M, 2, K), self.plain(2, N, K), self.plain(M, 2, N)), {}
        yield "fp8_einsum", ("bhr,hdr->bhd", self.rows(M, 2, K), self.blocks(2, N, K), self.plain(M, 2, N)), {}
        yield "fp8_gemm_nt_skip_head_mid", (self.rows(M, K), self.blocks(N, K), self.plain(M, 48), (8, 8, 8)), {}
        yield "batched_syrk", (self.plain(2, N, K), self.plain(2, N, N)), {"alpha": 2.0}
        yield "batched_symm", (self.plain(N).diag(), self.plain(N, K), self.plain(N, K)), {}

        choices = self.integers([0, 1], [1, -1])
        layer = (self.blocks(GROUPS, 2 * N, K), self.blocks(GROUPS, K, N), choices, self.plain(2, 2))
        yield "moe", (self.plain(2, K), *layer), {"activation_clamp": 7.0}
        gate = {"activation_beta": 1.0, "alternating_rows": True, "gate_up_bias": self.plain(GROUPS, 2 * N)}
        yield "moe", (self.plain(2, K), *layer), gate | {"down_bias": self.plain(GROUPS, K)}

    def indexer(self):
        q, weights = self.plain(2, 32, 128, dtype=FP8), self.plain(2, 32, dtype=torch.float32)
        keys, scales = self.rows(64, 128)
        windows = ((keys, scales.flatten()), weights, self.integers(0, 3), self.integers(64, 9))
        yield "fp8_mqa_logits", (q, *windows), {}
        yield "fp8_fp4_mqa_logits", ((q, None), *windows), {"logits_dtype": BF16}
        ones = self.integers(0x7F7F7F7F)
        fp4_q, fp4_keys = (self.plain(*rows, 64, dtype=torch.int8) for rows in [(2, 32), (64,)])
        yield "fp8_fp4_mqa_logits", ((fp4_q, ones.repeat(2, 32)), (fp4_keys, ones.repeat(64)), *windows[1:]), {}
        page = torch.cat([keys.view(torch.uint8).flatten(), scales.flatten().view(torch.uint8)]).view(1, 64, 1, 132)
        lengths = self.integers([64], [7])
        paged = (page, weights, lengths, self.integers([0], [0]), None, 64, True)
        yield "fp8_paged_mqa_logits", (q.unsqueeze(1), *paged), {}
        yield "fp8_fp4_paged_mqa_logits", ((q.unsqueeze(1), None), *paged), {}
        yield "get_paged_mqa_logits_metadata", (lengths, 64, 4), {}

        mx_page = torch.cat([keys.view(torch.uint8).flatten(), ones.repeat(64).view(torch.uint8)]).view_as(page)
        mx_flat = (q, ones.repeat(2, 32)), (keys, ones.repeat(64))
        mx_paged = (q.unsqueeze(1), ones.repeat(2, 1, 32)), mx_page
        # Metadata that names two whole blocks of 8 keys for each query, so that no logit is unspecified.
        flat_metadata = self.integers(16, 8, 0, 0, 40, 16, 8, 0, 8, 16).view(torch.uint8)
        paged_metadata = self.integers(16, 8, 64, 0, 5, 16, 8, 64, 1, 2).view(torch.uint8)
        ends, blocks = self.integers(64, 40), (self.integers([0, 5], [1, 2]), FP8, 8)
        yield "get_sparse_mqa_logits_metadata", (self.integers(0, 0), ends, 64, *blocks), {}
        yield "get_paged_sparse_mqa_logits_metadata", (ends, self.integers([0], [0]), None, 64, *blocks), {}
        yield "fp8_fp4_sparse_mqa_logits", (*mx_flat, weights, flat_metadata, 2, 8), {}
        yield "fp8_fp4_paged_sparse_mqa_logits", (*mx_paged, weights, paged_metadata, 2, 8), {}

    def scale_layouts(self):
        scales = self.rows(M, 640)[1]
        yield "get_mn_major_tma_aligned_tensor", (scales,), {}
        yield "get_mn_major_tma_aligned_tensor", (self.rows(8, K)[1].T.contiguous().T,), {}  # returned as it is
        yield "get_mn_major_tma_aligned_packed_ue8m0_tensor", (scales,), {}
        for ks_cpu in ([640, 128], None):
            groups = (self.integers(640, 128), ks_cpu, 128, 128)
            yield "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", (scales, *groups), {}
        yield "transform_sf_into_required_layout", (scales, M, 640, (1, 128, 128)), {"is_sfa": True}
        yield "transform_sf_into_required_layout", (scales, M * 128, 640, (1, 128, 128)), {"is_sfa": False}
        yield "transform_sf_into_required_layout", (scales, M, 160, (1, 32)), {}
        yield "transform_sf_into_required_layout", (scales, M * 128 - 5, 640, (128, 128)), {"expand_rows": True}

    def quantizers(self):
        yield "quantize", (self.plain(M, 200),), {}
        yield "quantize", (self.plain(2, 130, 200), B_BLOCK), {"ue8m0": True}
        yield "quantize", (self.plain(M, 200), (1, 32)), {"ue8m0": True, "fp4": True, "packed_scales": True}
        yield "quantize_with_transpose", (self.plain(M, 200),), {"aligned": True}
        yield "swiglu_quantize", (self.plain(M, 400),), {"activation_clamp": 3.0}
        yield "linear", (self.plain(2, M, K), self.blocks(N, K), self.plain(N)), {}
        yield "linear", (self.plain(M, K), self.blocks(N, K)), {"residual": self.plain(M, N)}
        gate = {
            "activation": "situ",
            "activation_alpha": 2.0,
            "down_bias": self.plain(K),
            "residual": self.plain(2, M, K),
        }
        yield "mlp", (self.plain(2, M, K), self.blocks(2 * N, K), self.blocks(K, N)), gate
        mxfp4 = gemmsmith.quantize(self.plain(32, K), (1, 32), ue8m0=True, fp4=True)
        yield "pack_weight", (mxfp4,), {}
        yield "unpack_weight", (gemmsmith.pack_weight(mxfp4),), {}
        yield "linear", (self.plain(M, K), gemmsmith.pack_weight(mxfp4)), {}
        yield "grouped_mm", (self.plain(M, K), self.plain(GROUPS, K, N), self.integers(2, 5)), {}
        yield "dequantize", (self.rows(M, 200),), {}
        yield "dequantize", ((self.plain(M, 64, dtype=torch.int8), self.rows(M, 512)[1]), (1, 32)), {}
