"""One guarded call of fp8_gemm_nt."""

import torch

import gemmsmith
from support.data import A_BLOCK, B_BLOCK, ExactData, real_values
from support.memory import ROW_MAJOR, Arena, poison

# (m, n, k) for each kernel family, with a partial tile in every direction.
FEW_ROWS = (5, 328, 1168)
MANY_ROWS = (1100, 1480, 400)
BOTH_FAMILIES = [FEW_ROWS, MANY_ROWS]


class DenseGemm:
    """Makes the tensors of a call. `run` only calls the library, so that it can be captured in a graph.

    `c` is None, "in-place" or "separate". `bias` is None or a dtype. `layouts` and `inputs` go by the tensors' names:
    a, a_scales, b, b_scales, c, bias and (in `layouts` only) d.
    """

    def __init__(
        self,
        device,
        m,
        n,
        k,
        *,
        dtype=torch.bfloat16,
        c=None,
        alpha=None,
        bias=None,
        layouts=None,
        data=ExactData,
        seed=0,
    ):
        self.data = data(device, seed)
        self.arena = Arena(device)
        self._layouts = dict(layouts or {})
        self.inputs = {}
        self.alpha = alpha
        self.a = self._operand("a", (m, k), A_BLOCK)
        self.b = self._operand("b", (n, k), B_BLOCK)
        self.d = self.arena.output("d", (m, n), dtype, self._layouts.pop("d", ROW_MAJOR))
        self.bias = None if bias is None else self._input("bias", self.data.values((n,), bias))
        self._addend = None if c is None else self.data.values((m, n), dtype)
        self.c = self._input("c", self._addend) if c == "separate" else {None: None, "in-place": self.d}[c]
        assert not self._layouts, "these name no tensor of the call"
        self._expected = None
        self.reset()

    def arguments(self):
        return {"a": self.a, "b": self.b, "d": self.d, "c": self.c, "alpha": self.alpha, "bias": self.bias}

    def reset(self):
        """Puts `d` back as it was before the first call."""
        if self.c is self.d:
            self.d.copy_(self._addend)
        else:
            poison(self.d)

    def run(self, **overrides):
        gemmsmith.fp8_gemm_nt(**self.arguments() | overrides)

    def check(self):
        self.data.judge(self.d, self.expected())
        self.arena.check()

    def verify(self, **overrides):
        """Runs the call afresh, and checks the result, the inputs and every guard byte."""
        self.reset()
        self.run(**overrides)
        self.check()

    def inputs_changed(self):
        """To be called after the test has written to an input, or replaced one."""
        self.arena.accept_inputs()
        self._expected = None

    def expected(self):
        """The result in float64."""
        if self._expected is None:
            total = real_values(self.a, A_BLOCK) @ real_values(self.b, B_BLOCK).T
            if self.alpha is not None:
                total *= self.alpha
            for addend in (self._addend, self.bias):
                if addend is not None:
                    total += addend.double()
            self._expected = total
        return self._expected

    def _input(self, name, values):
        self.inputs[name] = self.arena.input(name, values, self._layouts.pop(name, ROW_MAJOR))
        return self.inputs[name]

    def _operand(self, name, shape, block):
        values, scales = self.data.quantized(shape, block)
        return self._input(name, values), self._input(f"{name}_scales", scales)


def shape_id(shape):
    return "x".join(map(str, shape))
