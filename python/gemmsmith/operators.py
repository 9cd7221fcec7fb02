"""Registers gemmsmith's tensor functions as the operators `torch.ops.gemmsmith.*`.

torch.compile and torch.export import this module by themselves. Import it to load a program that they saved.
"""

import collections.abc
import functools
import inspect
import typing
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any

import torch
from torch.utils._pytree import tree_map

import gemmsmith._ops.split_mlp  # noqa: F401 (a saved program may call its operator)
from gemmsmith._ffi.arguments import Tensor as DLPackTensor
from gemmsmith._ops.cast import OUTPUT_PLACES, call_with_cast
from gemmsmith._ops.gradients import RULES
from gemmsmith._ops.mlp_gradients import mlp_rule
from gemmsmith._torch import autograd, eager
from gemmsmith._torch.declaration import DECLARED, ON_DECLARE, Declaration

RULES["mlp"] = mlp_rule  # not in a copy, since expert parallelism adds its rule when it is first used
_LIBRARY: Any = torch.library.Library("gemmsmith", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

_TENSORS = "Tensor?[]"  # a (data, scales) pair. A plain tensor in its place is a list of one
_SCHEMA_TYPES: dict[Any, str] = {
    DLPackTensor: "Tensor",
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "SymInt",
    float: "Scalar",  # which may be symbolic, as a NumPy scalar is under the compiler
    str: "str",
}
_VARYING_LISTS = ("ks_cpu",)  # new values in any other list of integers compile a new graph


def dispatch(name: str, values: Sequence[Any]) -> Any:
    """Calls the operator with the arguments of its function. The compiler traces this."""
    if _writes_pair(name, values):
        return call_with_cast(name, {key: values[place] for place, key in enumerate(DECLARED[name].names)})
    return eager.call_operator(name, eager.prepared(DECLARED[name].parameters, values))


def call_eagerly(declaration: Declaration, values: Sequence[Any]) -> Any:
    """The slow path of an eager call: its tensors are not plain, or autograd or a mode must see it."""
    if _writes_pair(declaration.name, values):
        return call_with_cast(declaration.name, declaration.named(values))
    if eager.is_jit_tracing():
        raise RuntimeError(
            f"{declaration.call_name(values)}: torch.jit.trace cannot record this call. Use torch.export.export."
        )
    values = eager.prepared(declaration.parameters, values)
    eager.check_tensors(declaration, values)
    if autograd.is_needed(declaration, values):
        return autograd.differentiate(declaration, values, RULES.get(declaration.name))
    return eager.call_below_autograd(declaration, values)


def _writes_pair(name: str, values: Sequence[Any]) -> bool:
    return name in OUTPUT_PLACES and isinstance(values[OUTPUT_PLACES[name]], (tuple, list))


def register(name: str) -> None:
    """Defines the operator of a function that the `operator` decorator has declared."""
    declaration = DECLARED[name]
    function, specs = declaration.function, declaration.parameters
    parameters = inspect.signature(function).parameters
    hints = typing.get_type_hints(function, localns={"torch": torch})
    declarations = [_declaration(parameters[spec.name], hints[spec.name], spec.is_written) for spec in specs]
    _LIBRARY.define(f"{name}({', '.join(declarations)}) -> {_result_type(hints['return'])}", tags=_TAGS)
    overload = getattr(torch.ops.gemmsmith, name).default
    defaults = [_schema_default(parameter.default, hints[key]) for key, parameter in parameters.items()]
    pairs = [place for place, spec in enumerate(specs) if spec.takes_pair]

    def values_of(arguments: Sequence[Any]) -> list[Any]:
        values = [*arguments, *defaults[len(arguments) :]]  # the dispatcher drops trailing defaults
        for place in pairs:
            if isinstance(values[place], list) and len(values[place]) == 1:
                (values[place],) = values[place]
        return values

    def run(*arguments: Any) -> Any:
        values = values_of(arguments)
        result = eager.run_if_plain(declaration, values)
        return _not_an_input(eager.run(declaration, values) if result is NotImplemented else result, arguments)

    def run_with_autograd(*arguments: Any) -> Any:
        values = values_of(arguments)
        if (result := eager.run_if_plain(declaration, values)) is not NotImplemented:
            return _not_an_input(result, arguments)
        if autograd.is_needed(declaration, values):
            eager.check_tensors(declaration, values)
            return autograd.differentiate(declaration, values, RULES.get(name), is_in_operator=True)
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*arguments)

    def run_fake(*arguments: Any) -> Any:
        if hints["return"] is NoneType:
            return None
        return _not_an_input((declaration.fake or function)(**declaration.named(values_of(arguments))), arguments)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, run_with_autograd, "Autograd")
    for key in ("Negative", "ZeroTensor"):  # PyTorch's own handling does not look inside a pair, and `run` does
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(overload, run_fake, lib=_LIBRARY)
    torch.library.register_vmap(overload, functools.partial(_run_each, declaration, overload), lib=_LIBRARY)


def _run_each(declaration: Declaration, overload: Any, info: Any, dimensions: Sequence[Any], *arguments: Any) -> Any:
    """`torch.vmap`, as one call for each item of the batch."""
    for spec, argument, dimension in zip(declaration.parameters, arguments, dimensions, strict=False):
        if spec.is_written and argument is not None and dimension is None:
            raise RuntimeError(
                f"{declaration.public_name}: under vmap, every item of the batch would write the same {spec.name}. "
                "Make it from a batched tensor, as with x.new_empty()."
            )

    def item(index: int, argument: Any, dimension: Any) -> Any:
        if isinstance(argument, list) and isinstance(dimension, list):
            return [item(index, *part) for part in zip(argument, dimension, strict=True)]
        return argument.select(dimension, index) if isinstance(dimension, int) else argument

    results = [overload(*item(index, list(arguments), list(dimensions))) for index in range(info.batch_size)]
    if results[0] is None:
        return None, None
    return tree_map(lambda *parts: torch.stack(parts), *results), 0


def _not_an_input(result: Any, inputs: Sequence[Any]) -> Any:
    """Copies a result that is one of the inputs. A function may return its input unchanged, but an operator may not."""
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
ON_DECLARE.append(register)
