"""Guarded calls of the sparse logits, whose reference is a choice of columns from a dense call's."""

import random

import torch

import gemmsmith
from support.data import BF16
from support.indexer import LARGEST, PagedIndexer
from support.memory import ROW_MAJOR, Arena, bits


class SparseIndexer:
    """Chooses up to `blocks` blocks of `size` keys for each query of `dense`, whose next_n is 1 if it is paged.

    The live indices increase, and the others are wild. A test may change them, and any input of `dense`.
    """

    def __init__(self, dense, blocks, size, *, unaligned=True, layout=ROW_MAJOR):
        self.dense, self.blocks, self.size = dense, blocks, size
        self.is_paged = isinstance(dense, PagedIndexer)
        self.unaligned = unaligned and not self.is_paged
        self.name = "fp8_fp4_paged_sparse_mqa_logits" if self.is_paged else "fp8_fp4_sparse_mqa_logits"
        self.metadata_name = f"get_{self.name.removeprefix('fp8_fp4_')}_metadata"
        self.indices = dense.arena.input("sparse_kv_block_indices", self.choose(0), layout)
        self.metadata = self.logits = None

    def choose(self, seed):
        choices = random.Random(seed)
        rows = []
        for first, end in self._windows():
            count = -(-(end - first) // self.size)
            live = sorted(choices.sample(range(count), min(count, self.blocks)))
            rows.append([first // self.size + block for block in live] + [LARGEST, -1] * self.blocks)
        chosen = torch.tensor([row[: self.blocks] for row in rows], dtype=torch.int32, device=self.dense.device)
        return chosen.view(len(rows), self.blocks)

    def metadata_arguments(self):
        dense = self.dense
        shared = {"sparse_kv_block_indices": self.indices, "qk_dtype": dense.q.dtype, "sparse_block_kv": self.size}
        if self.is_paged:
            pages = {"block_table": dense.table, "indices": None, "page_kv": dense.page_size}
            return {"context_lens": dense.lengths, **pages, **shared}
        windows = {"cu_seq_len_k_start": dense.starts, "cu_seq_len_k_end": dense.ends}
        return {**windows, "num_kv_tokens": len(dense.kv[0]), **shared, "use_unaligned_ks": self.unaligned}

    def arguments(self):
        dense = self.dense
        keys = {"kv_cache": dense.cache} if self.is_paged else {"kv": dense.kv}
        sizes = {"num_max_sparse_blocks": self.blocks, "sparse_block_kv": self.size}
        return {"q": (dense.q, dense.q_scales), **keys, "weights": dense.weights, "metadata": self.metadata, **sizes}

    def resolve(self, **overrides):
        self.metadata = getattr(gemmsmith, self.metadata_name)(**self.metadata_arguments() | overrides)

    def score(self, **overrides):
        self.logits = getattr(gemmsmith, self.name)(**self.arguments() | overrides)

    def run(self):
        self.resolve()
        self.score()

    def score_between_guards(self, dtype=torch.float32, layout=ROW_MAJOR):
        """Has the library write into NaN, as a C caller does."""
        dense = self.dense
        arena = Arena(dense.device)
        self.logits = arena.output("logits", (len(self.indices), self.blocks * self.size), dtype, layout)
        keys = (dense.cache,) if self.is_paged else dense.kv
        operands = dense.q, dense.q_scales, dense.weights, self.logits, *keys
        getattr(gemmsmith._ffi.native, self.name)(*operands, self.metadata, self.blocks, self.size)
        arena.check()

    def verify(self, layout=ROW_MAJOR):
        self.run()
        assert self.logits.dtype == BF16
        assert len(self.logits) < 2 or self.logits.stride(0) % 512 == 0 or not self.blocks
        self.check()
        self.score_between_guards(layout=layout)
        _, _, is_live = self._columns()
        assert (bits(self.logits)[~is_live] == -1).all(), "columns of entries that are not live were written"
        self.check()

    def check(self):
        keys, is_seen, _ = self._columns()
        dense, _ = self.dense.expected()
        expected = torch.nn.functional.pad(dense, (0, 1)).gather(1, keys.where(is_seen, 0))
        self.dense.data.judge(self.logits.where(is_seen, 0), expected.where(is_seen, 0))
        self.dense.arena.check()

    def _windows(self):
        dense = self.dense
        if self.is_paged:
            return [(0, end) for end in dense._ends(dense.table.shape[1] * dense.page_size).flatten().tolist()]
        return list(zip(*(bound.tolist() for bound in dense._windows(len(dense.kv[0]))), strict=True))

    def _columns(self):
        """For each column: its key, whether that is in the window, and whether its entry is live."""
        device = self.dense.device
        first, end = torch.tensor(self._windows(), dtype=torch.long, device=device).view(-1, 2).T[..., None]
        shift = first % self.size * self.unaligned
        nearest = self.indices.long().clamp(first // self.size, (end - 1 - shift) // self.size)
        columns = torch.arange(self.blocks * self.size, device=device)
        keys = (nearest * self.size + shift).repeat_interleave(self.size, 1) + columns % self.size
        is_live = columns // self.size * self.size < end - first
        return keys, is_live & (first <= keys) & (keys < end), is_live
