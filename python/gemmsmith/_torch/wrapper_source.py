"""Writes the source of the wrapper that the `operator` decorator puts around a function.

A warm call has only a few microseconds of host time. So the wrapper is generated with the function's own parameters and
an inline test for each tensor: a loop over `*arguments` would double the time of those tests.
"""

import inspect

from gemmsmith._torch.declaration import ArgumentSpec

# A view of a tensor with no memory has the address 0 plus its offset, which is below this.
_MIN_REAL_ADDRESS = 1 << 40

_WRAPPER = """
def make(function):
    def {name}({signature}):
        if compiler.is_compiling():
            return compiler.operators.dispatch("{name}", [{values}])
        types = _eager.plain_types()
        has_gradients = _eager.is_grad_enabled()
        try:
            is_plain = {quick_tests}
        except RuntimeError:  # a tensor with no storage, such as a sparse one
            is_plain = False
        if is_plain:
            try:
                result = function({arguments})
            except Exception as error:
                if {name}_is_plain({values}):
                    DECLARED["{name}"].explain(error, [{values}])
                    raise
            else:
                {bumps}
                return result
        if _eager.is_torch_function_off():
            return compiler.operators.call_eagerly(DECLARED["{name}"], [{values}])
        with _eager.without_torch_function():
            {unwrap}
            return {name}({arguments})

    def {name}_is_plain({values}):
        types = _eager.plain_types()
        has_gradients = _eager.is_grad_enabled()
        try:
            return {tests}
        except RuntimeError:
            return False

    return {name}, {name}_is_plain
"""


def wrapper_source(name: str, signature: inspect.Signature, parameters: list[ArgumentSpec], *, direct: bool) -> str:
    """Defines `make(function)`, which returns the wrapper, still without defaults, and its test alone."""
    declared = signature.parameters.values()
    bare = [parameter.replace(default=parameter.empty, annotation=parameter.empty) for parameter in declared]
    tensors = [parameter for parameter in parameters if parameter.takes_tensor or parameter.takes_pair]
    unwrap = [f"{p.name} = _eager.stored_pair({p.name}, {p.takes_tensor})" for p in parameters if p.takes_pair]
    written = [parameter for parameter in parameters if parameter.is_written]
    outputs = "".join(f"{parameter.name}, " for parameter in written)
    if any(parameter.is_optional for parameter in written):
        outputs = f"[output for output in ({outputs}) if output is not None]"
    return _WRAPPER.format(
        name=name,
        signature=str(inspect.Signature(bare))[1:-1],
        values=", ".join(signature.parameters),
        arguments=", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in declared),
        unwrap="; ".join(unwrap),
        tests=" and ".join(_test_of(parameter, direct=False) for parameter in tensors),
        quick_tests=" and ".join(_test_of(parameter, direct=direct) for parameter in tensors),
        bumps=f"_eager.increment_version(({outputs}))" if written else "pass",
    )


def _test_of(parameter: ArgumentSpec, *, direct: bool) -> str:
    def is_plain(tensor: str, source: str = "") -> str:
        """The test that DLPack describes `tensor` fully. With a `source`, it first assigns that to `tensor`."""
        # The library refuses a null or misaligned address, so only an offset can hide from it that there is no memory.
        is_left_to_library = f"not {tensor}.storage_offset() or " if direct else ""
        is_no_constant = "" if parameter.learns else f" and not isinstance({tensor}, _eager.Parameter)"
        return (
            f"type({f'{tensor} := {source}' if source else tensor}) in types and not {tensor}.is_neg() "
            f"and ({is_left_to_library}(address := {tensor}.data_ptr()) > {_MIN_REAL_ADDRESS} and not address & 7 "
            f"or _eager.is_addressable({tensor})) "
            f"and not (has_gradients and {tensor}.requires_grad{is_no_constant})"
        )

    key = parameter.name
    alternatives = [f"{key} is None"] if parameter.is_optional else []
    if parameter.takes_pair:
        alternatives.append(
            f"(type({key}) is tuple or type({key}) is list) and len({key}) == 2 and {is_plain('item', f'{key}[0]')} "
            f"and ((item := {key}[1]) is None or {is_plain('item')})"
        )
    if parameter.takes_tensor:
        alternatives.append(is_plain(key))
    return f"({' or '.join(alternatives)})"
