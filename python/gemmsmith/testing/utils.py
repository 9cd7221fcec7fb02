"""Choosing which tests run, and in what environment."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

__all__ = ["get_arch_major", "ignore_env", "test_filter"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def get_arch_major() -> int:
    """The major compute capability of the current GPU: 9 on Hopper."""
    import torch

    return torch.cuda.get_device_capability()[0]


def test_filter(
    condition: Callable[[], object],
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result | None]]:
    """A decorator that runs the function if `condition()` holds at the time of the call, and else prints a notice."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | None]:
        @functools.wraps(function)
        def filtered(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result | None:
            if condition():
                return function(*arguments, **keywords)
            print(f"{function.__name__}: skipped by its filter")
            return None

        return filtered

    return decorate


test_filter.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it wherever it is imported


def ignore_env(
    name: str, condition: Callable[[], object]
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """A decorator that unsets the environment variable `name` during each call at which `condition()` holds."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def without_variable(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            value = os.environ.pop(name, None) if condition() else None
            try:
                return function(*arguments, **keywords)
            finally:
                if value is not None:
                    os.environ[name] = value

        return without_variable

    return decorate
