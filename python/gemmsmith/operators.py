"""Registers gemmsmith's tensor functions as the operators `torch.ops.gemmsmith.*`.

torch.compile and torch.export import this module by themselves. Import it to load a program that they saved.
"""

import collections.abc
import inspect
import typing
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple

import torch

from gemmsmith import _arguments
from gemmsmith._tracing import DECLARED

_LIBRARY: Any = torch.library.Library("gemmsmith", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

_TENSORS = "Tensor?[]"  # a (data, scales) pair. A plain tensor in its place is a list of one
_SCHEMA_TYPES: dict[Any, str] = {
    _arguments.Tensor: "Tensor",
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
}
_VARYING_LISTS = ("ks_cpu",)  # new values in any other list of integers compile a new graph


class _Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, Any]
    pairs: tuple[str, ...]


_SIGNATURES: dict[str, _Signature] = {}


def dispatch(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Calls the operator with the arguments of its function. The compiler traces this."""
    names, defaults, pairs = _SIGNATURES[name]
    given = {key: arguments[place] for place, key in enumerate(names[: len(arguments)])}  # 2.8 cannot trace zip here
    if len(arguments) > len(names) or any(key in given for key in keywords):
        raise TypeError(f"{name}: there are too many arguments, or one was given both by position and by name.")
    named = {**defaults, **given, **keywords}
    for key in pairs:
        if isinstance(named[key], torch.Tensor):  # PyTorch would take its rows for the list
            named[key] = [named[key]]
    values = [named.pop(key) for key in names]
    result = getattr(torch.ops.gemmsmith, name).default(*values, **named)
    return tuple(result) if isinstance(result, list) else result


def register(name: str) -> None:
    """Defines the operator of a function that `_tracing.operator` has declared."""
    function, writes, fake = DECLARED[name]
    parameters = inspect.signature(function).parameters
    hints = typing.get_type_hints(function, localns={"torch": torch})
    declarations = [_declaration(parameter, hints[key], key in writes) for key, parameter in parameters.items()]
    _LIBRARY.define(f"{name}({', '.join(declarations)}) -> {_result_type(hints['return'])}", tags=_TAGS)

    names = tuple(parameters)
    defaults = {key: value.default for key, value in parameters.items() if value.default is not value.empty}
    pairs = tuple(key for key in names if _TENSORS in _schema_types(key, hints[key]))
    _SIGNATURES[name] = _Signature(names, defaults, pairs)
    left_out = {key: _schema_default(value, hints[key]) for key, value in defaults.items()}

    def by_name(values: Sequence[Any]) -> dict[str, Any]:
        named = left_out | dict(zip(names, values, strict=False))  # the dispatcher drops trailing defaults
        for key in pairs:
            if isinstance(named[key], list) and len(named[key]) == 1:
                (named[key],) = named[key]
        return named

    def run(*values: Any) -> Any:
        return _not_an_input(function(**by_name(values)), values)

    def run_fake(*values: Any) -> Any:
        return None if hints["return"] is NoneType else _not_an_input((fake or function)(**by_name(values)), values)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # which does not see an eager call either
    torch.library.register_fake(f"gemmsmith::{name}", run_fake, lib=_LIBRARY)


def _not_an_input(result: Any, inputs: Sequence[Any]) -> Any:
    """Some functions return a tensor that is already as it should be, which an operator may not."""
    if result is None or not any(result is value for value in inputs):
        return result
    if 0 in result.stride():
        return result.contiguous().clone()
    return result.new_empty_strided(result.shape, result.stride()).copy_(result.detach())


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, UnionType) else (hint,)


def _schema_types(name: str, hint: Any) -> set[str]:
    types = set()
    for alternative in _alternatives(hint):
        if typing.get_origin(alternative) in (collections.abc.Sequence, tuple):
            holds_integers = typing.get_args(alternative)[0] is int
            types.add(("SymInt[]" if name in _VARYING_LISTS else "int[]") if holds_integers else _TENSORS)
        elif alternative is not NoneType:
            types.add(_SCHEMA_TYPES[alternative])
    return types


def _declaration(parameter: inspect.Parameter, hint: Any, is_written: bool) -> str:
    name = parameter.name
    types = _schema_types(name, hint)
    (kind,) = {_TENSORS} if types == {"Tensor", _TENSORS} else types
    if is_written:
        kind = kind.replace("Tensor", f"Tensor({name}!)")
    if NoneType in _alternatives(hint):
        kind += "?"
    if parameter.default is parameter.empty:
        return f"{kind} {name}"
    return f"{kind} {name}={_schema_default(parameter.default, hint)!r}"


def _schema_default(default: Any, hint: Any) -> Any:
    if not isinstance(default, tuple):
        return default
    return None if NoneType in _alternatives(hint) else list(default)  # a schema's optional list has no other default


def _result_type(hint: Any) -> str:
    if hint is NoneType:
        return "()"
    if hint is torch.Tensor:
        return "Tensor"
    parts = typing.get_args(hint)
    is_fixed = typing.get_origin(hint) is tuple and Ellipsis not in parts
    return f"({', '.join(_SCHEMA_TYPES[part] for part in parts)})" if is_fixed else "Tensor[]"


for _name in DECLARED:
    register(_name)
