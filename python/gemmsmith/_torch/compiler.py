"""What traced code reads from outside itself. Each attribute is looked up on demand, which torch.compile does for real.

`is_compiling` is PyTorch's function, once somebody else has imported PyTorch. The name of a setting's getter gives its
value: the compiler takes that as a constant, and reads it again before each run to see that it still holds.
"""

import sys
from typing import Any

from gemmsmith._ffi import native

_SETTINGS = ("get_mk_alignment_for_contiguous_layout", "get_num_sms")


def __getattr__(name: str) -> Any:
    if name in _SETTINGS:
        return int(getattr(native, name)())
    if name != "is_compiling":
        raise AttributeError(name)
    if "torch" not in sys.modules:
        return lambda: False
    from torch.compiler import is_compiling

    globals()[name] = is_compiling  # later look-ups do not come here
    return is_compiling
