"""Reads from a module's bytecode which attributes its forward pass uses. The source may not be installed."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass
class Chain:
    """An expression such as `self.block.weight` or `layers[0].weight`."""

    from_self: bool
    attributes: tuple[str, ...] = ()
    is_called: bool = False


def chains_in_forward_pass(kind: type) -> list[Chain]:
    return [chain for code in _forward_pass_of(kind) for chain in _chains_in(code)]


def _forward_pass_of(kind: type) -> set[CodeType]:
    """The forward methods, and from there on each method, and each function of the same file, that is named."""
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    not_overridden = dict(reversed(members))
    ways_to_a_base = {"super", *(base.__name__ for base in kind.__mro__)}
    pending = _functions_in([value for name, value in not_overridden.items() if "forward" in name])
    codes: set[CodeType] = set()
    while pending:
        function = pending.pop()
        if function.__code__ in codes:
            continue
        own_codes = list(_with_nested(function.__code__))
        codes.update(own_codes)
        names = {name for code in own_codes for name in code.co_names}
        named_functions = _functions_in([function.__globals__.get(name) for name in names])
        pending += [named for named in named_functions if named.__module__ == function.__module__]
        reachable = members if names & ways_to_a_base else not_overridden.items()
        pending += _functions_in([value for name, value in reachable if name in names])
    return codes


def _functions_in(values: list[object]) -> list[FunctionType]:
    """Looks through decorators. No attribute is fetched from an unknown object, whose `__getattr__` may raise."""
    functions = []
    pending = list(values)
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, property):
            pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, functools.cached_property | functools.partialmethod | functools.partial):
            pending.append(value.func)
        elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            pending.append(wrapped)
        elif isinstance(value, FunctionType):
            functions.append(value)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    pending.append(cell.cell_contents)
    return functions


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _chains_in(code: CodeType) -> list[Chain]:
    chains: list[Chain] = []
    for step in dis.get_instructions(code):
        # After a jump, as in `(a if c else b).weight`, the instruction before is only one of the possible owners.
        if step.is_jump_target:
            chains.append(Chain(from_self=False))
        if step.opname in _ATTRIBUTE_LOADS:
            chains[-1].attributes += (step.argval,)
            chains[-1].is_called = _loads_to_call(step)
        elif step.opname != "EXTENDED_ARG":
            # From Python 3.13 on, one instruction may load two variables.
            variables = step.argval if "FAST" in step.opname and isinstance(step.argval, tuple) else [step.argval]
            is_load = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            chains += [Chain(from_self=is_load and variable == "self") for variable in variables]
    return [chain for chain in chains if chain.from_self or chain.attributes]


def _loads_to_call(step: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return bool((step.arg or 0) & 1)
    return step.opname == "LOAD_METHOD"
