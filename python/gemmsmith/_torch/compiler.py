"""What traced code reads from outside itself. torch.compile evaluates a module's attribute and does not trace it.

is_compiling    PyTorch's function, or one that returns False until somebody else has imported PyTorch
operators       the module `gemmsmith.operators`, which imports PyTorch
get_num_sms...  the value of that setting, which the compiler takes as a constant and guards before each run
"""

import sys
from collections.abc import Callable
from typing import Any

from gemmsmith._ffi import native

_SETTINGS = ("get_mk_alignment_for_contiguous_layout", "get_num_sms")

# `gemmsmith.operators` imports every operation, so it is above this layer. The package's `__init__` sets this hook.
load_operators: Callable[[], object]


def __getattr__(name: str) -> Any:
    if name in _SETTINGS:
        return int(getattr(native, name)())
    if name == "operators":
        return globals().setdefault(name, load_operators())  # noqa: F821
    if name != "is_compiling":
        raise AttributeError(name)
    if "torch" not in sys.modules:
        return lambda: False
    from torch.compiler import is_compiling

    globals()[name] = is_compiling  # later look-ups do not come here
    return is_compiling
