"""`torch.library.opcheck` on every operator that a piece of code would become under torch.compile."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_UNTRACED = ("test_schema", "test_autograd_registration", "test_faketensor")


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "gemmsmith":
            self.calls.append((operator, arguments, keywords))
        return operator(*arguments, **keywords or {})


def _same_values(before, after, **_):
    return torch.equal(before.double().nan_to_num(), after.double().nan_to_num())


def check_operators_of(code, device):
    """Runs `code`, and gives the names of the operators that were checked.

    The check that traces each with symbolic sizes takes too long for every run, so only a GPU gets it.
    """
    recorder = _Recorder()
    with recorder:
        code()
    options = {} if device.type == "cuda" else {"test_utils": _UNTRACED}
    # opcheck looks for changed inputs with allclose, which PyTorch lacks for FP8.
    with mock.patch("torch.allclose", _same_values):
        for operator, arguments, keywords in recorder.calls:
            arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
            torch.library.opcheck(operator, arguments, keywords, **options)
    return [operator.name().partition("::")[2] for operator, _, _ in recorder.calls]
