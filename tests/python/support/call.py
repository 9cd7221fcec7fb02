"""What every guarded call has in common."""

import torch

import gemmsmith
from support.data import A_BLOCK, B_BLOCK, FP4, FP8, ExactData, paired, parts, transposed
from support.memory import ROW_MAJOR, Arena, is_poisoned, poison
from support.ue8m0 import SCALE_FORMS


class GuardedCall:
    """Makes the tensors of a call. `run` only calls the library, so that it can be captured in a graph.

    `operands` is the dtype of `a` and `b`, or one for each. `form` is the suffix in the function's name, and `a` and
    `b` are kept in the shapes that it takes. `dtype` is that of `d`. `layouts` and `inputs` go by the tensors' names:
    a, a_scales, b, b_scales, c, bias and (in `layouts` only) d.

    `blocks` is (recipe_a, recipe_b). `scales` is a key of SCALE_FORMS, or one for each operand. FP4 is paired along
    the dimension that its layout makes contiguous.
    """

    NAME = ""  # of the function, with places for the kind of operands and the form

    def __init__(
        self,
        device,
        *,
        operands=FP8,
        form="nt",
        recipe=None,
        blocks=None,
        scales="floats",
        dtype=torch.bfloat16,
        alpha=None,
        layouts=None,
        data=ExactData,
        seed=0,
    ):
        self.data = data(device, seed)
        self.arena = Arena(device)
        self.inputs = {}
        self.form = form
        self.recipe = recipe
        self.alpha = alpha
        self._dtypes = dict(zip("ab", operands if isinstance(operands, tuple) else [operands] * 2, strict=True))
        self.is_scaled = self._dtypes["a"].itemsize == 1
        self.name = self.NAME.format("fp8" if self.is_scaled else "bf16", form)
        self._recipes = {} if blocks is None else {"recipe_a": blocks[0], "recipe_b": blocks[1]}
        blocks = blocks or ((A_BLOCK, B_BLOCK) if recipe is None else (recipe[::2], recipe[1:]))
        self._blocks = dict(zip("ab", blocks, strict=True))
        self._scale_forms = dict(zip("ab", scales if isinstance(scales, tuple) else [scales] * 2, strict=True))
        self._dtype = dtype
        self._layouts = dict(layouts or {})
        self._addend = None
        self._expected = None
        self.a = self.b = self.c = self.d = self.bias = None

    def arguments(self):
        recipe = self._recipes if self.recipe is None else {"recipe": self.recipe}
        return {"a": self.a, "b": self.b, "d": self.d, "alpha": self.alpha, **recipe}

    def reset(self):
        """Puts `d` back as it was before the first call."""
        if self.c is self.d:
            self.d.copy_(self._addend)
        else:
            poison(self.d)

    def run(self, **overrides):
        getattr(gemmsmith, self.name)(**self.arguments() | overrides)

    def check(self):
        result = self.d
        untouched = self._untouched_rows()
        if untouched is not None:
            assert is_poisoned(result[untouched]), "rows that belong to no group were written"
            result = result.masked_fill(untouched[..., None], 0)
        self.data.judge(result, self.expected(), self._dtypes["a"])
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
        """The result in float64, with zeros in the rows that are left alone."""
        if self._expected is None:
            self._expected = self._product()
            if self.alpha is not None:
                self._expected *= self.alpha
            for addend in (self._addend, self.bias):
                if addend is not None:
                    self._expected += addend.double()
        return self._expected

    def as_nt(self, name):
        """The operand as [..., M or N, K]."""
        return self._swap_for_form(name, getattr(self, name))

    def _product(self):
        """The result without `alpha`, `c` and `bias`."""
        raise NotImplementedError

    def _untouched_rows(self):
        """A mask of the rows of `d` that the call leaves alone, or None."""
        return None

    def _swap_for_form(self, name, operand):
        is_swapped = self.form[0] == "t" if name == "a" else self.form[1] == "n"
        return transposed(operand) if is_swapped else operand

    def _input(self, name, values):
        self.inputs[name] = self.arena.input(name, values, self._layouts.pop(name, ROW_MAJOR))
        return self.inputs[name]

    def _operand_values(self, name, shape):
        if self.is_scaled:
            data, scales = self.data.quantized(shape, self._blocks[name], self._dtypes[name])
            return data, SCALE_FORMS[self._scale_forms[name]](scales)
        return self.data.values(shape, self._dtypes[name])

    def _place_operand(self, name, values):
        if self._dtypes[name] == FP4:
            codes, scales = values
            values = paired(codes.mT).mT if self._layouts.get(name, ROW_MAJOR).transposed else paired(codes), scales
        tensors = [self._input(*item) for item in zip((name, f"{name}_scales"), parts(values), strict=False)]
        return tuple(tensors) if self.is_scaled else tensors[0]

    def _operand(self, name, shape):
        """`shape` ends with K, whatever the form."""
        return self._place_operand(name, self._swap_for_form(name, self._operand_values(name, shape)))

    def _place_output(self, shape, c=None):
        """Comes after the inputs. `c` is None, "in-place" or "separate"."""
        self.d = self.arena.output("d", shape, self._dtype, self._layouts.pop("d", ROW_MAJOR))
        self._addend = None if c is None else self.data.values(shape, self._dtype)
        self.c = self._input("c", self._addend) if c == "separate" else {None: None, "in-place": self.d}[c]
        assert not self._layouts, "these name no tensor of the call"
        self.reset()
