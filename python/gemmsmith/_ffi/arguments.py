"""The types of arguments, and the errors for wrong ones. Shapes, dtypes and values are checked in C++."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias


class Tensor(Protocol):
    """A tensor of any framework that speaks DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


Pair: TypeAlias = Sequence[Tensor]
"""A quantised operand, `(data, scales)`, as a tuple or a list."""

# A GEMM's `d`. Its operator takes only a tensor, and `gemmsmith.operators` gives a call with a pair to another one.
if TYPE_CHECKING:
    Output: TypeAlias = Tensor | Pair
else:
    Output = Tensor

_INTEGER_LIMIT = 2**63


def wrong_type(call: str, name: str, value: object, wanted: str) -> TypeError:
    if value is None:
        found = "None"
    elif hasattr(value, "__dlpack__"):
        framework = type(value).__module__.partition(".")[0]
        kind = "tensor" if framework == "torch" else f"{framework} {type(value).__name__}"
        found = f"a {kind} of shape {list(getattr(value, 'shape', ()))}"
    elif isinstance(value, (tuple, list)) and any(hasattr(item, "__dlpack__") for item in value):
        found = f"a {type(value).__name__} of length {len(value)}"
    else:
        found = f"the {type(value).__name__} {reprlib.repr(value)}"
    return TypeError(f"{call}: {name} must be {wanted}, not {found}.")


def split_pair(call: str, name: str, pair: Any) -> Any:
    # Plain unpacking would also accept a bare tensor of two rows.
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        return stored_pair(pair)
    raise wrong_type(call, name, pair, "a (data, scales) pair such as gemmsmith.quantize returns")


def is_quantized_weight(value: object) -> bool:
    """Whether it is an `nn.QuantizedWeight`, without importing PyTorch."""
    return type(value).__name__ == "QuantizedWeight" and hasattr(type(value), "pair")


def stored_pair(operand: Any, may_be_unquantized: bool = False) -> Any:
    """The operand, with a frozen layer's weight as its E4M3 data wherever it must mean that."""
    if isinstance(operand, (tuple, list)):
        return (operand[0].pair[0], operand[1]) if len(operand) == 2 and is_quantized_weight(operand[0]) else operand
    return operand.pair if not may_be_unquantized and is_quantized_weight(operand) else operand


def to_flag(call: str, name: str, value: Any) -> bool:
    if value is False or value is True:
        return bool(value)
    is_numpy_bool = getattr(value, "shape", None) == () and str(value.dtype) == "bool"
    if not is_numpy_bool and not (isinstance(value, numbers.Integral) and value in (0, 1)):
        raise wrong_type(call, name, value, "True or False")
    return bool(value)


def check_integer(call: str, name: str, value: object) -> None:
    if not _is_integer(value):
        raise wrong_type(call, name, value, "a 64-bit integer")


def check_integers(call: str, name: str, value: object, length: int | None = None) -> None:
    if not (isinstance(value, (tuple, list)) and length in (None, len(value)) and all(map(_is_integer, value))):
        raise wrong_type(call, name, value, "a list of integers" if length is None else f"a tuple of {length} integers")


def check_number(call: str, name: str, value: object) -> None:
    if not (_is_integer(value) if isinstance(value, numbers.Integral) else isinstance(value, numbers.Real)):
        raise wrong_type(call, name, value, "a float")


def check_compiled_dims(call: str, value: object) -> None:
    if not isinstance(value, str):
        raise wrong_type(call, "compiled_dims", value, "a string such as 'nk'")
    if value.strip("mnk"):
        raise RuntimeError(f"{call}: compiled_dims is {reprlib.repr(value)}. Use only the letters m, n and k.")


def check_tensor(call: str, name: str, value: Any) -> None:
    """Raises unless DLPack can describe `value`. It is slow, and meant to explain a call that has failed."""
    import tvm_ffi

    if not hasattr(value, "__dlpack__"):
        raise wrong_type(call, name, value, "a tensor")
    if getattr(value, "is_meta", False):
        raise RuntimeError(f"{call}: the device of {name} is meta, which holds no data. Use the CPU or a CUDA GPU.")
    if getattr(value, "is_nested", False):
        raise RuntimeError(f"{call}: a nested tensor was given for {name}. Pass a dense one.")
    layout = str(getattr(value, "layout", ""))
    if layout.startswith("torch.") and layout != "torch.strided":
        raise RuntimeError(f"{call}: the layout of {name} is {layout}. Make it dense with .to_dense().")
    try:
        tvm_ffi.from_dlpack(value.detach() if getattr(value, "requires_grad", False) else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")  # PyTorch appends a C++ backtrace
        is_old_pytorch = hasattr(value, "is_meta") and not hasattr(value, "__dlpack_c_exchange_api__")
        if is_old_pytorch and "float8" in reason:
            fix = "This PyTorch needs an add-on for that: pip install torch-c-dlpack-ext."
        else:
            fix = "Pass a plain, writable copy."
        raise RuntimeError(f"{call}: {name} cannot be shared through DLPack ({reason}). {fix}") from None


def check_torch_tensor(call: str, name: str, value: object) -> None:
    """For the functions that allocate their results, which only PyTorch can."""
    import torch

    if not isinstance(value, torch.Tensor):
        raise wrong_type(call, name, value, "a PyTorch tensor")
    if value.layout != torch.strided:
        raise RuntimeError(f"{call}: the layout of {name} is {value.layout}. Make it dense with .to_dense().")


def _is_integer(value: object) -> bool:
    # `int` is named first because asking an abstract class is slow.
    return isinstance(value, (int, numbers.Integral)) and -_INTEGER_LIMIT <= int(value) < _INTEGER_LIMIT
