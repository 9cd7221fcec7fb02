"""Guarded calls of the grouped GEMMs. Whatever a layout leaves out of an operand is filled with NaN.

`regroup(sizes)` moves a call to other group sizes in the same tensors, as between the replays of a graph.
`set_layout(values)` does so with raw values, which may be out of range: the references clamp them as documented.
GuardedCall has the options that are not described here.
"""

import torch

import gemmsmith
from support.call import GuardedCall
from support.data import A_BLOCK, each_part, parts, real_values
from support.memory import bits, poison


def round_up(value, multiple):
    return value + -value % multiple


def scale_blocks(length, block_size=128):
    return -(-length // block_size)


def end_offsets(sizes, alignment):
    ends = []
    for size in sizes:
        ends.append(round_up(ends[-1] if ends else 0, alignment) + size)
    return ends


def spans_to_ends(ends, alignment, extent):
    """A slice for each group."""
    ends = [min(max(end, 0), extent) for end in ends]
    starts = [min(round_up(end, alignment), extent) for end in [0, *ends][:-1]]
    return [slice(start, max(start, end)) for start, end in zip(starts, ends, strict=True)]


class GroupedCall(GuardedCall):
    """`layout` is the tensor on the device, and `layout_values` is the same as a list."""

    def regroup(self, sizes):
        self.set_layout(self._layout_for(sizes))

    def set_layout(self, values):
        self.layout_values = list(values)
        self.layout.copy_(torch.tensor(self.layout_values, dtype=torch.int32))
        for tensor, clean in self._clean:
            bits(tensor).copy_(bits(clean))
        self._poison_padding()
        self.inputs_changed()

    def _place_layout(self, values, padded_operands):
        self.layout = self._input("layout", torch.zeros(len(values), dtype=torch.int32))
        self._clean = [(tensor, tensor.clone()) for operand in padded_operands for tensor in parts(operand)]
        self.set_layout(values)

    def _layout_for(self, sizes):
        return sizes

    def _poison_padding(self):
        raise NotImplementedError

    def _weights(self, group):
        return real_values(each_part(self.as_nt("b"), lambda tensor: tensor[group]), self._blocks["b"])


class ContiguousGemm(GroupedCall):
    """Groups of `sizes` rows, each starting at a multiple of `alignment`, in the row layout or with `psum`.

    `m` is the number of rows in all, by default the last aligned end. `run` sets the alignment.
    """

    NAME = "m_grouped_{}_gemm_{}_contiguous"

    def __init__(self, device, sizes, n, k, *, psum=False, alignment=128, m=None, **options):
        super().__init__(device, **options)
        self.psum = psum
        self.alignment = alignment
        self.group_count = len(sizes)
        self.m = sum(round_up(size, alignment) for size in sizes) if m is None else m
        self.a = self._operand("a", (self.m, k))
        self.b = self._operand("b", (len(sizes), n, k))
        self._place_layout(self._layout_for(sizes), [self.a])
        self._place_output((self.m, n))

    def arguments(self):
        return super().arguments() | {"grouped_layout": self.layout, "use_psum_layout": self.psum}

    def run(self, **overrides):
        gemmsmith.set_mk_alignment_for_contiguous_layout(self.alignment)
        super().run(**overrides)

    def check(self):
        super().check()
        zeroed = (self.owners() < 0) & ~self._untouched_rows()
        assert not self.d[zeroed].any(), "the padding is not exactly zero"

    def owners(self):
        """The group of each row, or -1."""
        if not self.psum:
            return self.layout.masked_fill((self.layout < 0) | (self.layout >= self.group_count), -1)
        return self.layout.new_tensor(self._row_layout(self.layout_values))

    def _row_layout(self, ends):
        owners = [-1] * self.m
        for group, span in enumerate(spans_to_ends(ends, self.alignment, self.m)):
            owners[span] = [group] * (span.stop - span.start)
        return owners

    def _layout_for(self, sizes):
        ends = end_offsets(sizes, self.alignment)
        assert all(end <= self.m for end, size in zip(ends, sizes, strict=True) if size), "the groups do not fit"
        return [min(end, self.m) for end in ends] if self.psum else self._row_layout(ends)

    def _poison_padding(self):
        padding = self.owners()[:, None] < 0
        for tensor in parts(self.a):
            bits(tensor).masked_fill_(padding, -1)

    def _untouched_rows(self):
        written = round_up(max(self.layout_values), self.alignment) if self.psum else self.m
        return torch.arange(self.m, device=self.d.device) >= written

    def _product(self):
        total = torch.zeros_like(self.d, dtype=torch.float64)
        a = real_values(self.a, self._blocks["a"])
        owners = self.owners()
        for group in set(owners.tolist()) - {-1}:
            rows = (owners == group).nonzero()[:, 0]
            total[rows] = a[rows] @ self._weights(group).T
        return total


class MaskedGemm(GroupedCall):
    """Groups with room for `capacity` rows each, of which `counts` are in use."""

    NAME = "m_grouped_{}_gemm_{}_masked"

    def __init__(self, device, counts, capacity, n, k, *, expected_m=None, **options):
        super().__init__(device, **options)
        self.expected_m = max(sum(counts) // len(counts), 1) if expected_m is None else expected_m
        self.capacity = capacity
        self.a = self._operand("a", (len(counts), capacity, k))
        self.b = self._operand("b", (len(counts), n, k))
        self._place_layout(counts, [self.a])
        self._place_output((len(counts), capacity, n))

    def arguments(self):
        return super().arguments() | {"masked_m": self.layout, "expected_m": self.expected_m}

    def _poison_padding(self):
        for tensor in parts(self.a):
            bits(tensor).masked_fill_(self._untouched_rows()[..., None], -1)

    def _untouched_rows(self):
        return torch.arange(self.capacity, device=self.layout.device) >= self.layout[:, None]

    def _product(self):
        total = real_values(self.a, self._blocks["a"]) @ self._weights(slice(None)).mT
        return total.masked_fill_(self._untouched_rows()[..., None], 0)


class KGroupedGemm(GroupedCall):
    """Groups of `lengths` along K, given as they are or, with `psum`, as end offsets.

    `ks_cpu` says whether the call gets a host copy of the lengths. `spare_k` adds unused room after the last group,
    with scales to match. `c` is None, "in-place" or "separate". `run` sets the alignment.
    """

    NAME = "k_grouped_{}_gemm_{}_contiguous"

    def __init__(self, device, lengths, m, n, *, psum=False, alignment=128, ks_cpu=True, spare_k=0, c=None, **options):
        super().__init__(device, **{"form": "tn", "dtype": torch.float32} | options)
        if self.recipe is None:
            self._blocks["b"] = A_BLOCK
        self.psum = psum
        self.alignment = alignment
        self.sizes = {"a": m, "b": n}
        padded = [round_up(length, alignment if psum else 1) for length in lengths]
        self.ks_cpu = padded if ks_cpu else None
        self.k = sum(padded) + spare_k
        self.scale_blocks = sum(map(self._blocks_in, [*lengths, spare_k]))
        self.a = self._stacked_operand("a")
        self.b = self._stacked_operand("b")
        self._place_layout(self._layout_for(lengths), [self.a, self.b])
        self._place_output((len(lengths), m, n), c)

    def arguments(self):
        layout = {"ks_cpu": self.ks_cpu, "grouped_layout": self.layout, "use_psum_layout": self.psum}
        return super().arguments() | layout | {"c": self.c}

    def run(self, **overrides):
        gemmsmith.set_mk_alignment_for_contiguous_layout(self.alignment)
        super().run(**overrides)

    def spans(self):
        if self.psum:
            return spans_to_ends(self.layout_values, self.alignment, self.k)
        return spans_to_ends(end_offsets([max(length, 0) for length in self.layout_values], 1), 1, self.k)

    def _layout_for(self, sizes):
        return end_offsets(sizes, self.alignment) if self.psum else sizes

    def _blocks_in(self, length):
        return scale_blocks(length, self._blocks["a"][1])

    def _stacked_operand(self, name):
        if not self.is_scaled:
            return self._operand(name, (self.sizes[name], self.k))
        data, scales = self._operand_values(
            name, (self.sizes[name], max(self.k, self._blocks[name][1] * self.scale_blocks))
        )
        data, scales = data[:, : self.k], scales[:, : self.scale_blocks]
        return self._place_operand(name, (data.T, scales.T) if self.form == "tn" else (data.flatten(), scales))

    def _data_of(self, name, span):
        """As [M or N, length]."""
        data = parts(getattr(self, name))[0]
        size = self.sizes[name]
        if self.form == "tn":
            return data[span].T
        return data[size * span.start : size * span.stop].view(size, span.stop - span.start)

    def _scales_of(self, name):
        return self._swap_for_form(name, getattr(self, name)[1])

    def _poison_padding(self):
        spans = self.spans()
        gaps = []
        covered = 0
        for span in [*sorted(spans, key=lambda span: span.start), slice(self.k, self.k)]:
            if span.start > covered:
                gaps.append(slice(covered, span.start))
            covered = max(covered, span.stop)
        for name in "ab":
            for gap in gaps:
                poison(self._data_of(name, gap))
            if self.is_scaled:
                poison(self._scales_of(name)[:, sum(self._blocks_in(span.stop - span.start) for span in spans) :])

    def _product(self):
        total = torch.zeros_like(self.d, dtype=torch.float64)
        blocks = slice(0, 0)
        for group, span in enumerate(self.spans()):
            blocks = slice(blocks.stop, blocks.stop + self._blocks_in(span.stop - span.start))
            a, b = (self._data_of(name, span) for name in "ab")
            if self.is_scaled:
                a, b = (a, self._scales_of("a")[:, blocks]), (b, self._scales_of("b")[:, blocks])
            total[group] = real_values(a, self._blocks["a"]) @ real_values(b, self._blocks["b"]).T
        return total
