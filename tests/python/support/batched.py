"""Guarded calls of the einsums, the symmetric GEMMs and the GEMM that skips each head's middle."""

from dataclasses import dataclass

import torch

from gemmsmith._ffi import tuning
from support.call import GuardedCall
from support.data import BF16, each_part, real_values
from support.memory import is_poisoned
from support.streams import capture


@dataclass(frozen=True)
class Order:
    """A layout whose dimensions lie in memory as `axes` lists them, the outermost first, each padded by `padding`."""

    axes: tuple
    padding: int = 0
    offset: int = 0

    def strides(self, shape, itemsize):
        strides = [0] * len(shape)
        stride = 1
        for axis in reversed(self.axes):
            strides[axis] = stride
            stride = stride * max(shape[axis], 1) + self.padding
        return strides


class Einsum(GuardedCall):
    """`sizes` goes by letter, and `expr` has an arrow. `c` is None, "in-place" or "separate"."""

    def __init__(self, device, expr, sizes, *, operands=BF16, c=None, **options):
        super().__init__(device, operands=operands, **options)
        self.name = "fp8_einsum" if self.is_scaled else "einsum"
        self.expr = expr
        self._terms = dict(zip("abd", expr.replace("->", ",").split(","), strict=True))
        self._real_values = {}
        self.a = self._lettered_operand("a", sizes, self._terms["b"])
        self.b = self._lettered_operand("b", sizes, self._terms["a"])
        self._place_output([sizes[letter] for letter in self._terms["d"]], c)

    def arguments(self):
        recipe = {} if self.recipe is None else {"recipe": self.recipe}
        return {"expr": self.expr, "a": self.a, "b": self.b, "d": self.d, "c": self.c, **recipe}

    def _lettered_operand(self, name, sizes, other):
        """It is made as [batch..., rows..., summed...], in which order the blocks of scales are the usual ones."""
        term = self._terms[name]
        made = sorted(term, key=lambda letter: (letter not in self._terms["d"], letter not in other))
        values = self._operand_values(name, [sizes[letter] for letter in made])
        order = [made.index(letter) for letter in term]
        self._real_values[name] = real_values(values, self._blocks[name]).permute(order)
        return self._place_operand(name, each_part(values, lambda tensor: tensor.permute(order)))

    def _product(self):
        return torch.einsum(self.expr, self._real_values["a"], self._real_values["b"]).clone()


class SymmetricCall(GuardedCall):
    """`batch` is None for 2-D tensors. A `c` is not symmetric."""

    def __init__(self, device, batch, m, k, *, operands=BF16, c=None, alpha=1.0, beta=1.0, **options):
        super().__init__(device, operands=operands, **options)
        self.factors = {"alpha": alpha, "beta": beta}
        leading = () if batch is None else (batch,)
        self._place_output((*leading, m, self._place_operands(leading, m, k)), c)

    def arguments(self):
        b = {} if self.b is None else {"b": self.b}
        return {"a": self.a, **b, "d": self.d, "c": self.c, **self.factors}

    def expected(self):
        if self._expected is None:
            self._expected = self.factors["alpha"] * self._product()
            if self._addend is not None:
                self._expected += self.factors["beta"] * self._addend.double()
        return self._expected

    def _place_operands(self, leading, m, k):
        """Returns the number of columns of `d`."""
        raise NotImplementedError


class Syrk(SymmetricCall):
    NAME = "batched_syrk"

    def _place_operands(self, leading, m, k):
        self.a = self._operand("a", (*leading, m, k))
        return m

    def _product(self):
        return self.a.double() @ self.a.double().mT


class Symm(SymmetricCall):
    NAME = "batched_symm"

    def _place_operands(self, leading, m, k):
        square = self._operand_values("a", (*leading, m, m))
        self.a = self._input("a", square.triu() + square.triu(1).mT)
        self.b = self._operand("b", (*leading, m, k))
        return k

    def _product(self):
        return self.a.double() @ self.b.double()


class SkipHeadMid(GuardedCall):
    NAME = "fp8_gemm_nt_skip_head_mid"

    def __init__(self, device, m, heads, splits, k, **options):
        super().__init__(device, **options)
        self.splits = splits
        left, mid, right = splits
        self._is_mid = torch.tensor(([False] * left + [True] * mid + [False] * right) * heads, device=device).bool()
        self.a = self._operand("a", (m, k))
        self.b = self._operand("b", (heads * (left + right), k))
        self._place_output((m, heads * (left + mid + right)))

    def arguments(self):
        return {"a": self.a, "b": self.b, "d": self.d, "head_splits": self.splits, "recipe": self.recipe}

    def check(self):
        self.data.judge(self.d[:, ~self._is_mid], self.expected())  # a failure names columns of the product
        assert is_poisoned(self.d[:, self._is_mid]), "mid columns were written"
        self.arena.check()

    def _product(self):
        return real_values(self.a, self._blocks["a"]) @ real_values(self.b, self._blocks["b"]).T


def verify_eagerly_and_in_a_graph(gemm):
    device = gemm.d.device
    try:
        gemm.verify()
    except AssertionError as failure:
        if device.type == "cuda":
            plan = tuning.candidates(gemm.run)[0]
            raise AssertionError(f"{failure}: {plan.request} by {plan.kernel_name} with {plan.fields}") from failure
        raise
    if device.type == "cuda":
        gemm.reset()
        capture(device, gemm.run)()
        gemm.check()


def verify_every_candidate(gemm):
    """Tries them all before it fails, since which of them fail says most about the fault."""
    plans = tuning.candidates(gemm.run)
    assert plans
    tuning.compile_all(plans)
    failures = []
    for plan in plans:
        with tuning.forced(plan.fields):
            try:
                gemm.verify()
            except AssertionError as failure:
                failures.append(f"{plan.kernel_name} with {plan.fields}: {str(failure).splitlines()[0]}")
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} of {len(plans)} plans for {plans[0].request}:", *failures]))
