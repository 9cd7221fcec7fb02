"""gemmsmith.testing."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gemmsmith.testing import calc_diff, numeric
from support.data import RandomData


class LargestFloat64(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("shape", [(), (1001,), (37, 41), (1, 3, 250), (3, 1000)], ids=str)
def test_calc_diff_follows_its_formula_in_small_pieces(device, shape, monkeypatch):
    monkeypatch.setattr(numeric, "_PIECE_ELEMENTS", 100)
    data = RandomData(device)
    x = data.values(shape, torch.bfloat16)
    y = x + data.values(shape[::-1], torch.float32).permute(tuple(reversed(range(len(shape)))))

    with LargestFloat64() as largest:
        result = calc_diff(x, y)

    x, y = x.double(), y.double()
    assert (result.shape, result.dtype) == ((), torch.float64)
    assert result.item() == pytest.approx((1 - 2 * (x * y).sum() / (x * x + y * y).sum()).item(), rel=1e-9)
    assert 0 < largest.elements <= 100


def test_calc_diff_at_its_extremes(device):
    x = torch.arange(6, dtype=torch.float64, device=device)
    assert calc_diff(x, x) == 0
    assert calc_diff(x, -x) == 2
    assert calc_diff(x, 0 * x) == 1
    assert calc_diff(0 * x, 0 * x) == 0
    assert calc_diff(x[:0], x[:0]) == 0
    assert calc_diff(x, x / x).isnan()
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("y", "error", "pattern"),
    [
        (torch.ones(3, 2), RuntimeError, r"\[2, 3\].*\[3, 2\]"),
        (torch.ones(2, 3, device="meta"), RuntimeError, "cpu.*meta"),
        (1.0, TypeError, "y must be a PyTorch tensor"),
    ],
)
def test_calc_diff_refuses_bad_input(y, error, pattern):
    with pytest.raises(error, match=f"^calc_diff: .*{pattern}"):
        calc_diff(torch.ones(2, 3), y)
