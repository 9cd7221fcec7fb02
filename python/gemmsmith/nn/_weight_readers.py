"""Finds the layers whose `weight` a module reads itself. It would misread FP8 data that comes without its scales."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SAME_IN_FP8 = ("device", "shape")


@functools.cache
def layers_read_by(kind: type) -> frozenset[str]:
    """Each `x` for which the class's forward pass says `.x.weight`.

    If it reads the weight of anything else, such as a variable or a list's item, that may be any layer that it names.
    """
    codes = _forward_pass_of(kind)
    owners = {owner for code in codes for owner in _owners_of_weights(code)}
    if None in owners:
        return frozenset(name for code in codes for name in code.co_names)
    return frozenset(filter(None, owners))


def _forward_pass_of(kind: type) -> set[CodeType]:
    """The forward methods, and from there on each method, and each function of the same file, that is named."""
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    pending = [value for name, value in members if "forward" in name]
    codes: set[CodeType] = set()
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function.fget if isinstance(function, property) else function)  # type: ignore[arg-type]
        if not inspect.isfunction(function) or function.__code__ in codes:
            continue
        own_codes = list(_with_nested(function.__code__))
        codes.update(own_codes)
        names = {name for code in own_codes for name in code.co_names}
        named_functions = filter(inspect.isfunction, map(function.__globals__.get, names))
        pending += [value for value in named_functions if value.__module__ == function.__module__]
        pending += [value for name, value in members if name in names]
    return codes


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _owners_of_weights(code: CodeType) -> Iterator[str | None]:
    """The attribute before each `.weight`, or None where something else than an attribute or `self` stands there."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for owner, read, use in zip(steps, steps[1:], steps[2:], strict=False):
        if read.argval != "weight" or (use.opname in _ATTRIBUTE_LOADS and use.argval in _SAME_IN_FP8):
            continue
        # From Python 3.13 on, one instruction may load two variables.
        variable = owner.argval[-1] if "FAST" in owner.opname and isinstance(owner.argval, tuple) else owner.argval
        if owner.opname in _ATTRIBUTE_LOADS:
            yield owner.argval
        elif read.opname in _ATTRIBUTE_LOADS and variable != "self":
            yield None
