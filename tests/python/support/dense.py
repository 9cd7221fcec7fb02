"""One guarded call of a dense GEMM."""

from support.call import GuardedCall
from support.data import real_values

# (m, n, k) for each kernel family, with a partial tile in every direction.
FEW_ROWS = (5, 328, 1168)
MANY_ROWS = (1100, 1480, 400)
BOTH_FAMILIES = [FEW_ROWS, MANY_ROWS]


class DenseGemm(GuardedCall):
    """`c` is None, "in-place" or "separate". `bias` is None or a dtype. GuardedCall has the other options."""

    NAME = "{}_gemm_{}"

    def __init__(self, device, m, n, k, *, c=None, bias=None, **options):
        super().__init__(device, **options)
        self.a = self._operand("a", (m, k))
        self.b = self._operand("b", (n, k))
        self.bias = None if bias is None else self._input("bias", self.data.values((n,), bias))
        self._place_output((m, n), c)

    def arguments(self):
        return super().arguments() | {"c": self.c, "bias": self.bias}

    def _product(self):
        return real_values(self.as_nt("a"), self._blocks["a"]) @ real_values(self.as_nt("b"), self._blocks["b"]).T


def shape_id(shape):
    return "x".join(map(str, shape))
