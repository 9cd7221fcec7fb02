"""Makes a model's tensors from a checkpoint's, which may be renamed, split by expert, joined or permuted.

transformers' own conversions say how. Those that only move whole rows are applied to quantised data and to its scales
alike, so no bit changes. Any other is applied to the values.
"""

import collections
import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gemmsmith.nn._checkpoint import in_fp32
from gemmsmith.nn._files import in_layer_order
from gemmsmith.nn._formats import BYTES, Pair, block_of, grid_of, shape_of, spread, values_of
from gemmsmith.nn._published import Published, StoredWeight

Parts = dict[str, list[Tensor]]  # by the pattern that their names matched

_ALONG_ONE_DIMENSION = ("MergeModulelist", "Concatenate", "Chunk", "Split", "Interleave")
_OF_ROWS = ("PermuteForRope", "ErnieFuseAndSplitTextVisionExperts")
_ONE_EXPERT = re.compile(r"(.+\.|)([0-9]+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass
class Route:
    """The weights of a checkpoint from which the model's tensor `target` is made, sometimes together with others.

    Attributes:
        converter: transformers' `WeightConverter`, if one applies.
        stacks_experts: There is none, but each source is one expert's matrix, [N, K].
    """

    target: str
    converter: Any = None
    stacks_experts: bool = False
    sources: dict[str, list[StoredWeight]] = field(default_factory=lambda: collections.defaultdict(list))

    @property
    def weights(self) -> list[StoredWeight]:
        return [weight for weights in self.sources.values() for weight in weights]

    @property
    def keys(self) -> list[str]:
        return [key for weight in self.weights for key in weight.keys]

    @property
    def is_quantized(self) -> bool:
        return any(weight.is_quantized for weight in self.weights)

    @property
    def is_direct(self) -> bool:
        return self.converter is None and not self.stacks_experts

    @property
    def steps(self) -> list[str]:
        return [type(step).__name__ for step in getattr(self.converter, "operations", ())]

    @property
    def is_one_by_one(self) -> bool:
        """Whether it only stacks a matrix for each expert and projection."""
        return self.stacks_experts or self.steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Routes(dict[str, Route]):
    """The route to each tensor of a model, for the weights of `published` that have one.

    Args:
        expected: The model's state dict as it would be unquantised. Only shapes and dtypes are read.
        transposed: The keys in it of weights that are [..., K, N].
        conversions: transformers' for this model. They record whether they were used.
    """

    def __init__(
        self,
        published: Published,
        model: Any,
        expected: Mapping[str, Tensor],
        transposed: set[str],
        conversions: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        self.published, self.expected, self.transposed = published, expected, transposed
        self._config = getattr(model, "config", None)
        self._prefix = getattr(model, "base_model_prefix", None)
        self._renamings = [each for each in conversions if not hasattr(each, "operations")]
        self._converters = [each for each in conversions if hasattr(each, "operations")]
        for name in sorted(published.weights, key=in_layer_order):  # experts are stacked in this order
            if found := self.find(name):
                route, pattern = found
                route = self.setdefault(route.target, route)
                route.sources[pattern].append(published.weights[name])

    @property
    def calibration(self) -> set[str]:
        """The keys of activations' scales, which may be dropped. Some models have tensors with such names too."""
        return self.published.calibration.difference(*(route.keys for route in self.values()))

    def find(self, name: str) -> tuple[Route, str] | None:
        """An empty route for the weight of this name, and the pattern that it matched."""
        renamed = name
        for renaming in self._renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        for converter in self._converters:
            converted, pattern = converter.rename_source_key(renamed)
            if pattern is not None and (target := self._in_model(converted)):
                # A transposition that depends on the shape is what `_read` does for every stack.
                only_turns = [getattr(step, "check_dims", False) for step in converter.operations] == [True]
                return Route(target, None if only_turns else converter), pattern
        if target := self._in_model(renamed) or self._in_model(name):
            return Route(target), ""
        if match := _ONE_EXPERT.fullmatch(renamed):
            role = _PROJECTIONS.get(match[3], match[3])
            if target := self._in_model(match[1] + role) or self._in_model(f"{match[1]}gate_up_proj"):
                return Route(target, stacks_experts=True), role
        return None

    def assemble(self, route: Route, tensors: Mapping[str, Tensor]) -> dict[str, Tensor | Pair]:
        """The model's tensors, from those with the route's keys. A pair is [..., N, K], however the model has it."""
        self._refuse_missing_experts(route)
        if route.is_direct:
            first, *others = route.weights
            if others:
                raise self.published.error(first.data, f"{first.data} and {others[0].data} are both {route.target}.")
            results = {route.target: self._read(first, tensors, route.target)}
        else:
            parts = {key: [self._read(each, tensors) for each in weights] for key, weights in route.sources.items()}
            try:
                results = self._rearranged(route, parts)
            except (RuntimeError, ValueError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise self._misfit(route, f"they do not fit together: {str(error).splitlines()[0]}") from error
        for name, result in results.items():
            shape = self.turned(name, shape_of(result[0])) if isinstance(result, tuple) else list(result.shape)
            if name in self.expected and shape != (needed := list(self.expected[name].shape)):
                raise self._misfit(route, f"that gives {shape}, and the model's {name} is {needed}")
        return {name: result for name, result in results.items() if name in self.expected}

    def turned(self, name: str, shape: Sequence[int]) -> list[int]:
        """A shape [..., N, K] as the model has the weight `name`, or the reverse."""
        return [*shape[:-2], shape[-1], shape[-2]] if name in self.transposed else list(shape)

    def unquantized(self, name: str, result: Tensor | Pair) -> Tensor:
        """One of the results of `assemble`, as the unquantised model has it."""
        if isinstance(result, tuple):
            result = values_of(result).mT if name in self.transposed else values_of(result)
        return result.to(self.expected[name].dtype).contiguous()

    def is_stored_transposed(self, weight: StoredWeight, target: str | None) -> bool:
        """Whether the checkpoint has it as [..., K, N]."""
        return (target in self.transposed) != self._is_turned(weight, target)

    def _in_model(self, key: str) -> str | None:
        """A checkpoint of a base model loads into a model with a head, and the reverse."""
        spellings = [key.removeprefix(f"{self._prefix}."), f"{self._prefix}.{key}", key] if self._prefix else [key]
        return next((each for each in spellings if each in self.expected), None)

    def _read(self, weight: StoredWeight, tensors: Mapping[str, Tensor], target: str | None = None) -> Tensor | Pair:
        if weight.is_quantized:
            return self.published.pair(weight, tensors, is_transposed=self.is_stored_transposed(weight, target))
        return tensors[weight.data].mT if self._is_turned(weight, target) else tensors[weight.data]

    def _is_turned(self, weight: StoredWeight, target: str | None) -> bool:
        """Stacks of experts are published both ways round, so their shape decides unless they are square."""
        shape = list(self.published.shape(weight))
        return (
            target is not None
            and len(shape) == 3
            and shape != list(self.expected[target].shape) == [shape[0], shape[2], shape[1]]
        )

    def _rearranged(self, route: Route, parts: dict[str, list[Tensor | Pair]]) -> dict[str, Tensor | Pair]:
        rearrange = functools.partial(self._stack if route.stacks_experts else self._convert, route)
        pairs = {key: [each for each in listed if isinstance(each, tuple)] for key, listed in parts.items()}
        dtypes = {each[0].dtype if isinstance(each, tuple) else None for listed in parts.values() for each in listed}
        if len(dtypes) == 1 and None not in dtypes and self._moves_only_rows(route):
            return dict(_rearranged_pairs(rearrange, pairs, route.is_one_by_one))
        dtype = self.expected[route.target].dtype

        def as_values(part: Tensor | Pair) -> Tensor:
            return values_of(part).to(dtype) if isinstance(part, tuple) else part

        results = rearrange({key: list(map(as_values, listed)) for key, listed in parts.items()})
        turns = route.stacks_experts and route.target in self.transposed
        return {name: result.mT if turns else result for name, result in results.items()}

    def _moves_only_rows(self, route: Route) -> bool:
        if route.stacks_experts:
            return True
        leading = range(self.expected[route.target].dim() - 1)
        return route.target not in self.transposed and all(
            name in _OF_ROWS or (name in _ALONG_ONE_DIMENSION and step.dim in leading)
            for name, step in zip(route.steps, route.converter.operations, strict=True)
        )

    def _convert(self, route: Route, parts: Parts) -> dict[str, Tensor]:
        converter = copy.deepcopy(route.converter)
        converter.collected_tensors.update(parts)
        # Some steps ask the model for the shape of a parameter, which a quantised weight is not.
        model = SimpleNamespace(get_parameter=self.expected.__getitem__, config=self._config)
        results = converter.convert(route.target, model=model, config=self._config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def _stack(self, route: Route, parts: Parts) -> dict[str, Tensor]:
        return {route.target: torch.cat([torch.stack(parts[role]) for role in sorted(parts)], dim=1)}

    def _refuse_missing_experts(self, route: Route) -> None:
        if route.is_one_by_one:
            for weights in route.sources.values():
                names = {weight.name for weight in weights}
                if match := re.fullmatch(r"(.+\.|)[0-9]+(\..+)", weights[0].name):
                    for expert in range(len(self.expected[route.target])):
                        if (name := f"{match[1]}{expert}{match[2]}") not in names:
                            raise self.published.error(weights[0].data, f"{name} is missing, beside {min(names)}.")

    def _misfit(self, route: Route, fault: str) -> Exception:
        """Names the source whose shape is the rarest."""
        shapes = collections.Counter(map(self.published.shape, route.weights))
        odd = min(route.weights, key=lambda weight: shapes[self.published.shape(weight)])
        others = f", one of the {len(route.weights)} tensors for {route.target}" if len(route.weights) > 1 else ""
        message = f"{odd.data} has shape {list(self.published.shape(odd))}{others}, but {fault}."
        return self.published.error(odd.data, f"{message} Load a checkpoint of this model.")


def _rearranged_pairs(
    rearrange: Callable[[Parts], dict[str, Tensor]], parts: dict[str, list[Pair]], only_stacks: bool
) -> dict[str, Pair]:
    """Blocks may be cut or shuffled on the way, so each row takes its own scales along."""
    pairs = [pair for listed in parts.values() for pair in listed]
    blocks = set(map(block_of, pairs))
    height, width = min(block[0] for block in blocks), min(block[1] for block in blocks)
    are_alike = len({scales.dtype for _, scales in pairs}) == 1
    keeps_blocks = only_stacks and len(blocks) == 1 and all(data.shape[-2] % height == 0 for data, _ in pairs)
    keeps_blocks &= len(parts) == 1 or width < pairs[0][0].shape[-1]  # a gate's and an up's single scales make no grid

    def travelling(pair: Pair) -> Tensor:
        scales, (rows, columns) = pair[1] if are_alike else in_fp32(pair[1]), block_of(pair)
        if keeps_blocks:
            return scales
        return spread(scales, (rows, -(-columns // width)), grid_of(shape_of(pair[0]), (1, width)))

    datas = rearrange({key: [data.view(BYTES) for data, _ in listed] for key, listed in parts.items()})
    scales = rearrange({key: list(map(travelling, listed)) for key, listed in parts.items()})
    results = {name: (data.view(pairs[0][0].dtype), scales[name]) for name, data in datas.items()}
    return results if keeps_blocks else {name: _in_blocks(pair, height, width) for name, pair in results.items()}


def _in_blocks(pair: Pair, height: int, width: int) -> Pair:
    """Scales of single rows, as those of square blocks or of the whole matrix again if they still are."""
    data, scales = pair
    if scales.is_meta or height == 1:
        return pair
    for rows in (data.shape[-2],) * (scales.shape[-1] == 1) + (height,) * (height == width in (128, 32)):
        firsts = scales[..., ::rows, :]
        if torch.equal(spread(firsts, (rows, 1), scales.shape), scales):
            return data, firsts.contiguous()
    return pair
