"""Remembers how a quantised checkpoint was written, so that its model can be saved that way again, bit for bit.

transformers then reads the copy as it reads the original, whichever formats that has.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.nn._checkpoint import stored_scales
from gemmsmith.nn._files import Shards
from gemmsmith.nn._formats import Block, Pair, block_of, spread, transposed
from gemmsmith.nn._published import StoredWeight
from gemmsmith.nn._routes import Routes

# Those that transformers knows, with the field that lists their unquantised layers. It passes over any other method,
# such as ModelOpt's, and takes the data for the weights.
_EXCLUSION_FIELDS = {
    "compressed-tensors": "ignore",
    **dict.fromkeys(("fp8", "mxfp8", "mxfp4", "fbgemm_fp8"), "modules_to_not_convert"),
}


class _Piece(NamedTuple):
    """One weight of the checkpoint: the whole of a layer's, or one expert's matrix."""

    weight: StoredWeight
    block: Block
    is_transposed: bool
    expert: int | None
    part: int  # of an expert's rows, which are a gate's and an up's
    parts: int


@dataclass
class PublishedForm:
    """What a checkpoint has beside the values of its tensors.

    Attributes:
        settings: The checkpoint's `quantization_config`.
        headers: The shape and dtype of each of its tensors.
        pieces: Of each quantised weight, by its name in the model.
        calibration: The scales of activations, which our layers do without and other readers need.
        unloaded: The model's tensors that the checkpoint may lack, such as a new head.
    """

    settings: dict[str, Any]
    headers: dict[str, tuple[torch.Size, torch.dtype]]
    pieces: dict[str, list[_Piece]]
    calibration: dict[str, Tensor]
    unloaded: set[str]

    def quantized_tensors(self, pairs: Mapping[str, Pair]) -> dict[str, Tensor] | None:
        """Under the checkpoint's keys. None if a weight has left its format, or `pairs` lacks a stack."""
        tensors = dict(self.calibration)
        for name, pieces in self.pieces.items():
            if name not in pairs and name.endswith(".weight"):  # it was dequantised, and the config will say so
                continue
            if name not in pairs or pairs[name][0].is_meta:
                return None
            for piece in pieces:
                if (pair := _cut(pairs[name], piece)) is None:
                    return None
                data, scales = transposed(pair) if piece.is_transposed else pair
                weight = piece.weight
                (shape, dtype), (grid, scale_dtype) = self.headers[weight.data], self.headers[weight.scales[0]]
                scales = stored_scales(scales, scale_dtype)
                # A weight that has changed has FP32 scales, which may stand for narrower floats but not for exponents.
                fits = scales.dtype == scale_dtype or min(scales.itemsize, scale_dtype.itemsize) > 1
                if not fits or (data.numel(), scales.numel()) != (shape.numel(), grid.numel()):
                    return None
                tensors |= {weight.data: data.view(dtype).reshape(shape), weight.scales[0]: scales.reshape(grid)}
                for key in weight.zero_points:
                    tensors[key] = torch.zeros(self.headers[key][0], dtype=self.headers[key][1], device="cpu")
        return tensors

    def settings_beside(self, others: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """The `quantization_config`, given the unquantised tensors. None if they are not named as they were."""
        stored_names = {pieces[0].weight.name: name for name, pieces in self.pieces.items()}
        dequantized = others.keys() & stored_names.keys()
        new = others.keys() - self.headers.keys() - dequantized
        if not new <= self.unloaded:
            return None
        settings = copy.deepcopy(self.settings)
        # Readers take a layer's name in the model, or its name in the checkpoint.
        matrices = {
            *dequantized,
            *map(stored_names.__getitem__, dequantized),
            *(k for k in new if others[k].dim() == 2),
        }
        if layers := sorted(key.removesuffix(".weight") for key in matrices):
            field = _EXCLUSION_FIELDS[settings["quant_method"]]
            settings[field] = [*(settings.get(field) or ["lm_head"]), *layers]
        return settings


def form_of(routes: Routes, shards: Shards, settings: dict[str, Any]) -> PublishedForm | None:
    """None if transformers cannot read the checkpoint, or rearranges a quantised weight other than by stacking."""
    if settings.get("quant_method") not in _EXCLUSION_FIELDS:
        return None
    pieces: dict[str, list[_Piece]] = {}
    for route in filter(lambda route: route.is_quantized, routes.values()):
        if not (route.is_direct or route.is_one_by_one) or not all(each.is_quantized for each in route.weights):
            return None
        order = route.converter.source_patterns if route.converter else sorted(route.sources)
        pieces[route.target] = []
        for part, pattern in enumerate(order):
            for expert, weight in enumerate(route.sources[pattern]):
                turns = route.is_direct and routes.is_stored_transposed(weight, route.target)
                block = block_of(routes.published.pair(weight, shards.tensors, is_transposed=turns))
                piece = _Piece(weight, block, turns, None if route.is_direct else expert, part, len(order))
                pieces[route.target].append(piece)
    headers = {key: (tensor.shape, tensor.dtype) for key, tensor in shards.tensors.items()}
    unloaded = routes.expected.keys() - routes.keys()
    return PublishedForm(copy.deepcopy(settings), headers, pieces, shards.load(routes.calibration), unloaded)


def _cut(pair: Pair, piece: _Piece) -> Pair | None:
    """None if the piece's rows no longer share their scales as its blocks would."""
    if piece.expert is None:
        return pair if block_of(pair) == piece.block else None
    data, scales = pair[0][piece.expert], pair[1][piece.expert]
    of_rows = spread(scales, (block_of(pair)[0], 1), (len(data), scales.shape[1]))
    data, of_rows = (each.chunk(piece.parts)[piece.part] for each in (data, of_rows))
    scales = of_rows[:: piece.block[0]].contiguous()
    return (data, scales) if torch.equal(spread(scales, (piece.block[0], 1), of_rows.shape), of_rows) else None
