"""Changes to PTX, for `simulator.gpu(edit=...)`. A kernel that has no match runs as it is."""

import functools
import re


def replace(pattern, replacement):
    return functools.partial(re.sub, pattern, replacement)


def without(opcode):
    """Drops every instruction that starts so, with its guard."""
    return replace(rf"(@!?%?\w+\s+)?{re.escape(opcode)}[^;]*;", "")
