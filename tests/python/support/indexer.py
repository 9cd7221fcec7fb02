"""Guarded calls of the attention indexer."""

from functools import partial

import torch

import gemmsmith
from gemmsmith.testing import calc_diff
from support.data import FP8, ExactData
from support.memory import POISON, ROW_MAJOR, Arena, Layout, bits

LARGEST = 2**31 - 1
WILD_PAGES = [LARGEST, -1, -LARGEST - 1, 10**6]
LARGEST_DIFFERENCE = {torch.float32: 5e-6, torch.bfloat16: 3e-5}
PIECE_ELEMENTS = 1 << 24  # of the reference's largest temporary
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def real_rows(values, scales):
    """What heads or keys stand for, in float64. It shares no code with the library."""
    if values.dtype != FP8:
        codes = torch.stack([values & 15, values >> 4 & 15], -1).flatten(-2).long()
        unscaled = torch.tensor(FP4_VALUES, dtype=torch.float64, device=codes.device)[codes]
    else:
        unscaled = values.float().double()
    if scales is None or scales.dtype == torch.float32:
        return unscaled * (1 if scales is None else scales.double()[..., None])
    exponents = scales[..., None] >> 8 * (torch.arange(unscaled.shape[-1], device=scales.device) // 32) & 255
    return unscaled * (exponents.long() + 1023 - 127 << 52).view(torch.float64)


def weighted_scores(q, keys, weights):
    """Float64 [R, T, H, D] and [R, L, D], with [R, T, H], give [R, T, L]."""
    scores = (q.flatten(1, 2) @ keys.mT).relu_().unflatten(1, q.shape[1:3])
    return (weights.double()[:, :, None] @ scores)[:, :, 0]


def pack_pages(keys, scales):
    """[pages, size, bytes] and [pages, size] as uint8 [pages, size * (bytes + 4)]."""
    return torch.cat([keys.view(torch.uint8).flatten(1), scales.contiguous().view(torch.uint8)], dim=1)


class IndexerCall:
    """Makes the tensors of a call. `run` only calls the library, so that it can be captured in a graph.

    `dtype` is that of the logits, and `weights` that of the weights. `layouts` and `inputs` go by the arguments' names.
    Keys that no window covers, and their scales, are NaN unless `spoils` is off.
    """

    name = ""  # of the function

    def __init__(self, device, query_shape, *, fp4, mxfp8, dtype, weights, clean, layouts, data, seed):
        self.device = torch.device(device)
        self.data = data(device, seed)
        self.arena = Arena(device)
        self.inputs = {}
        self.dtype = dtype
        self.clean = clean
        self.logits = None
        self._layouts = dict(layouts or {})
        self._expected = None
        self._output_arena = None
        values, scales = self._mx(query_shape, fp4) if fp4 or mxfp8 else (self.data.values(query_shape, FP8), None)
        self.q = self._input("q", values)
        self.q_scales = None if scales is None else self._input("q_scales", scales)
        self.weights = self._input("weights", self._weights(self.q.shape[:-2].numel(), query_shape[-2]).to(weights))

    def arguments(self):
        q = self.q, self.q_scales
        return {"q": q, "weights": self.weights, "clean_logits": self.clean, "logits_dtype": self.dtype}

    def run(self, **overrides):
        self.logits = getattr(gemmsmith, self.name)(**self.arguments() | overrides)
        return self.logits

    def run_into(self, logits):
        """Has the library write into `logits`, as a C caller does."""
        native = getattr(gemmsmith._ffi.native, self.name)
        native(self.q, self.q_scales, self.weights, logits, self.clean, *self._key_arguments())
        self.logits = logits

    def verify(self, layout=ROW_MAJOR, **overrides):
        """Checks the public call. Then checks a call into NaN between guards, which shows every stray or lost write."""
        self.run(**overrides)
        self.check()
        self.run_into(self.guarded_logits(layout))
        self.check(is_guarded=True)

    def guarded_logits(self, layout=ROW_MAJOR):
        self._output_arena = Arena(self.device)
        return self._output_arena.output("logits", (len(self.weights), self.columns), self.dtype, layout)

    def check(self, is_guarded=False):
        expected, inside = self.expected()
        logits = self.logits
        assert (logits.shape, logits.dtype, logits.device.type) == (expected.shape, self.dtype, self.device.type)
        if isinstance(self.data, ExactData):
            self._refuse(inside & (logits != expected.to(self.dtype)), "logits are wrong")
        else:
            self._refuse(inside & ~logits.isfinite(), "logits are not finite")
            assert calc_diff(logits[inside], expected[inside]).item() < LARGEST_DIFFERENCE[self.dtype]
        if self.clean:
            self._refuse(~inside & ~logits.isneginf(), "entries outside the windows are not -inf")
        elif is_guarded:
            self._refuse(~inside & (bits(logits) != -1), "entries outside the windows were written")
        self.arena.check()
        if is_guarded:
            self._output_arena.check()

    def inputs_changed(self):
        """To be called after the test has written to an input."""
        self.arena.accept_inputs()
        self._expected = None

    def expected(self):
        """The logits in float64, with -inf outside the windows, and a mask of the windows."""
        if self._expected is None:
            values, first, end = self._reference()
            columns = torch.arange(self.columns, device=self.device)
            inside = (first[:, None] <= columns) & (columns < end[:, None])
            self._expected = values.masked_fill(~inside, -torch.inf), inside
        return self._expected

    def _reference(self):
        """The logits of all columns, and for each row the first column of its window and the one after its last."""
        raise NotImplementedError

    def _key_arguments(self):
        raise NotImplementedError

    def _refuse(self, wrong, what):
        if not wrong.any():
            return
        expected, inside = self.expected()
        rows = wrong.any(1).nonzero()[:, 0]
        lines = [f"{self}: {int(wrong.sum())} {what}, in {len(rows)} of {len(wrong)} rows: {runs(wrong.any(1))}"]
        for row in [*rows[:3].tolist(), *rows[3:][-1:].tolist()]:
            columns = wrong[row].nonzero()[:4, 0]
            lines.append(
                f"row {row}, window {runs(inside[row])}: columns {runs(wrong[row])} start with "
                f"{self.logits[row][columns].tolist()}, not {expected[row][columns].tolist()}"
            )
        raise AssertionError("\n".join(lines))

    def _input(self, name, values):
        self.inputs[name] = self.arena.input(name, values, self._layouts.pop(name, ROW_MAJOR))
        return self.inputs[name]

    def _integers(self, values):
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def _weights(self, queries, heads):
        """Exact ones are powers of two of either sign, from 1/4 to 2, so that every head shows in the sum."""
        values = self.data.values((queries, heads), torch.float32)
        if not isinstance(self.data, ExactData):
            return values
        _, sizes = self.data.quantized((queries, heads), (1, 1))
        return torch.where(values < 0, -sizes, sizes)

    def _mx(self, shape, fp4):
        """Any FP4 codes, or FP8, with scales from 1/2 to 2, so that sums are exact. A word's unused bytes are NaN."""
        *rows, head_size = shape
        draw = partial(torch.randint, generator=self.data.generator, device=self.device, dtype=torch.uint8)
        scales = draw(126, 129, (*rows, 4))
        scales[..., head_size // 32 :] = POISON
        values = draw(0, 256, (*rows, head_size // 2)).view(torch.int8) if fp4 else self.data.values(shape, FP8)
        return values, scales.view(torch.int32)[..., 0]

    def _real_queries(self, some):
        return real_rows(self.q[some], None if self.q_scales is None else self.q_scales[some])

    def _keys(self, count, used):
        """`count` keys like the queries, and their scales. They are NaN where `used` is false, unless that is None."""
        if self.q_scales is not None:
            fp4 = self.q.dtype != FP8
            keys, scales = self._mx((count, self.q.shape[-1] * (2 if fp4 else 1)), fp4)
            return keys, scales if used is None else scales.masked_fill(~used, -1)
        head_size = self.q.shape[-1]
        keys, scales = self.data.quantized((max(count, 1), head_size), (1, head_size))
        keys, scales = keys[:count], scales[:count, 0].contiguous()
        if used is not None:
            keys.view(torch.uint8).masked_fill_(~used[:, None], POISON)
            scales.masked_fill_(~used, torch.nan)
        return keys, scales


def runs(mask, most=6):
    """The true stretches of a vector, such as "0-63, 128"."""
    edges = torch.nn.functional.pad(mask.int(), (1, 1)).diff().nonzero()[:, 0].view(-1, 2)
    texts = [str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in edges[:most].tolist()]
    return ", ".join(texts + [f"... to {int(edges[-1, 1]) - 1}"] * (len(edges) > most) if texts else ["none"])


class UnpagedIndexer(IndexerCall):
    """`starts` and `ends` may hold anything. With `max_seqlen_k` it never cleans. IndexerCall has the other options."""

    name = "fp8_fp4_mqa_logits"

    def __init__(
        self,
        device,
        starts,
        ends,
        keys,
        heads=64,
        head_size=128,
        *,
        max_seqlen_k=0,
        fp4=False,
        mxfp8=False,
        dtype=torch.float32,
        weights=torch.float32,
        clean=True,
        spoils=True,
        layouts=None,
        data=ExactData,
        seed=0,
    ):
        clean = clean and not max_seqlen_k
        options = {"dtype": dtype, "weights": weights, "clean": clean, "layouts": layouts, "data": data, "seed": seed}
        super().__init__(device, (len(starts), heads, head_size), fp4=fp4, mxfp8=mxfp8, **options)
        self.max_seqlen_k = max_seqlen_k
        self.columns = max_seqlen_k or keys
        self.starts = self._input("cu_seq_len_k_start", self._integers(starts))
        self.ends = self._input("cu_seq_len_k_end", self._integers(ends))
        first, end = self._windows(keys)
        positions = torch.arange(keys, device=self.device)
        used = ((first[:, None] <= positions) & (positions < end[:, None])).any(0)
        values, scales = self._keys(keys, used if spoils else None)
        self.kv = self._input("kv", values), self._input("kv_scales", scales)
        assert not self._layouts, "these name no tensor of the call"

    def __repr__(self):
        return f"q {list(self.q.shape)}, {len(self.kv[0])} keys, max_seqlen_k {self.max_seqlen_k}, {self.dtype}"

    def arguments(self):
        windows = {"cu_seq_len_k_start": self.starts, "cu_seq_len_k_end": self.ends, "max_seqlen_k": self.max_seqlen_k}
        return super().arguments() | {"kv": self.kv, **windows}

    def _key_arguments(self):
        return *self.kv, self.starts, self.ends, self.max_seqlen_k

    def _windows(self, keys):
        first = self.starts.long().clamp(0, keys)
        return first, self.ends.long().clamp(0, keys).clamp(first, first + self.columns)

    def _reference(self):
        keys = real_rows(*self.kv)
        first, end = self._windows(len(keys))
        values = torch.zeros(len(self.q), len(keys) + self.max_seqlen_k, dtype=torch.float64, device=self.device)
        step = max(1, PIECE_ELEMENTS // max(1, self.q.shape[1] * len(keys)))
        for row in range(0, len(self.q), step):
            rows = slice(row, row + step)
            piece = weighted_scores(self._real_queries(rows)[None], keys[None], self.weights[None, rows])
            values[rows, : len(keys)] = piece[0]
        if not self.max_seqlen_k:
            return values, first, end
        places = first[:, None] + torch.arange(self.columns, device=self.device)
        return values.gather(1, places), torch.zeros_like(first), end - first


class PagedIndexer(IndexerCall):
    """`lengths` is [B, next_n], or [B] with `next_n` given, and may hold anything.

    The table covers `columns` keys unless `table_width` says otherwise. Each request has pages of its own, in random
    order, and wild numbers past its context unless `spoils` is off. `page_padding` and `cache_offset` are in bytes.
    IndexerCall has the other options.
    """

    name = "fp8_fp4_paged_mqa_logits"

    def __init__(
        self,
        device,
        lengths,
        columns,
        heads=64,
        head_size=128,
        page_size=64,
        *,
        next_n=1,
        table_width=None,
        page_padding=0,
        cache_offset=0,
        fp4=False,
        mxfp8=False,
        dtype=torch.float32,
        weights=torch.float32,
        clean=True,
        spoils=True,
        layouts=None,
        data=ExactData,
        seed=0,
    ):
        lengths = torch.as_tensor(lengths, dtype=torch.int32, device=device)
        next_n = lengths.shape[1] if lengths.ndim == 2 else next_n
        page_layout = Layout("pages", extra_pitch=page_padding, offset=cache_offset)
        layouts = {"kv_cache": page_layout, **(layouts or {})}
        options = {"dtype": dtype, "weights": weights, "clean": clean, "layouts": layouts, "data": data, "seed": seed}
        super().__init__(device, (len(lengths), next_n, heads, head_size), fp4=fp4, mxfp8=mxfp8, **options)
        self.columns = columns
        self.page_size = page_size
        self.lengths = self._input("context_lens", lengths)
        self._place_pages(-(-columns // page_size) if table_width is None else table_width, spoils)
        self.metadata = gemmsmith.get_paged_mqa_logits_metadata(self.lengths, page_size, gemmsmith.get_num_sms())
        assert not self._layouts, "these name no tensor of the call"

    def __repr__(self):
        cache = f"cache {list(self.cache.shape)} with page stride {self.cache.stride(0)}"
        return f"q {list(self.q.shape)}, {cache}, lengths {list(self.lengths.shape)}, {self.dtype}"

    def arguments(self):
        pages = {"kv_cache": self.cache, "context_lens": self.lengths, "block_table": self.table}
        return super().arguments() | pages | {"schedule_meta": self.metadata, "max_context_len": self.columns}

    def _key_arguments(self):
        return self.cache, self.lengths, self.table, self.metadata, self.columns, None

    def _ends(self, room):
        """[B, next_n]"""
        lengths = self.lengths.long()
        if lengths.ndim == 1:
            lengths = lengths[:, None] + torch.arange(1 - self.q.shape[1], 1, device=self.device)
        return lengths.clamp(0, min(room, self.columns))

    def _place_pages(self, width, spoils):
        size = self.page_size
        contexts = torch.nn.functional.pad(self._ends(width * size), (0, 1)).amax(1)  # next_n may be 0
        filled = (contexts[:, None] - size * torch.arange(width, device=self.device)).clamp(0, size)
        is_owned = filled > 0 if spoils else torch.ones_like(filled, dtype=torch.bool)
        owned = int(is_owned.sum())
        # The first page and the last belong to no request. They are what a wild number would read.
        count = owned + 2
        numbers = 1 + torch.randperm(owned, generator=self.data.generator, device=self.device)
        wild = torch.arange(filled.numel(), device=self.device).view_as(filled) % len(WILD_PAGES)
        table = self._integers(WILD_PAGES)[wild]
        table[is_owned] = numbers.int()
        self.table = self._input("block_table", table)

        used_slots = torch.zeros(count, dtype=torch.long, device=self.device)
        used_slots[numbers] = filled[is_owned]
        used = torch.arange(size, device=self.device) < used_slots[:, None]
        keys, scales = self._keys(count * size, used.flatten() if spoils else None)
        pages = self._input("kv_cache", pack_pages(keys.view(count, size, -1), scales.view(count, size)))
        self.cache = pages.unflatten(1, (size, 1, -1))

    def _reference(self):
        requests, next_n, heads, head_bytes = self.q.shape
        size = self.page_size
        ends = self._ends(self.table.shape[1] * size if len(self.cache) else 0)
        values = torch.zeros(requests, next_n, self.columns, dtype=torch.float64, device=self.device)
        longest = int(ends.max()) if ends.numel() else 0
        width = -(-longest // size)
        weights = self.weights.unflatten(0, (requests, next_n))
        step = max(1, PIECE_ELEMENTS // max(1, width * size * max(next_n * heads, 2 * head_bytes)))
        for request in range(0, requests if longest else 0, step):
            some = slice(request, request + step)
            pages = self.cache.flatten(1)[self.table[some, :width].long().clamp(0, len(self.cache) - 1)]
            keys = pages[..., : size * head_bytes].contiguous().view(self.q.dtype).view(len(pages), -1, head_bytes)
            scales = pages[..., size * head_bytes :].contiguous().flatten(1)
            keys = real_rows(keys, scales.view(torch.float32 if self.q_scales is None else torch.int32))
            values[some, :, :longest] = weighted_scores(self._real_queries(some), keys, weights[some])[..., :longest]
        return values.flatten(0, 1), torch.zeros_like(ends.flatten()), ends.flatten()
