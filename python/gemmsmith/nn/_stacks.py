"""The state dict of a layer of experts, whose weights are stacks [E, N, K]."""

from collections.abc import Mapping
from typing import Any

from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith.nn._checkpoint import checked_pair
from gemmsmith.nn._formats import Pair, quantize_like, values_of
from gemmsmith.nn._weight_holder import WeightHolder


class StackHolder(WeightHolder):
    """A frozen stack takes quantised data in any format, and quantises values. A parameter takes values of either."""

    def _quantized_entries(self, entries: Mapping[str, Any], prefix: str) -> dict[str, Pair]:
        pairs = {}
        for short in self._WEIGHTS:
            name, scale_name = prefix + short, f"{prefix}{short}_scale_inv"
            if name in entries:
                check_torch_tensor(self._CALL, name, entries[name])
            if scale_name in entries or (name in entries and entries[name].itemsize == 1):
                for needed in (name, scale_name):
                    if needed not in entries:
                        raise RuntimeError(f"{self._CALL}: {needed} is missing. Load quantised data with its scales.")
                pairs[short] = checked_pair(name, entries[name], scale_name, entries[scale_name], self._CALL)
            if name in entries:
                self._require_shape(short, name, entries[name])
        return pairs

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._turned(destination, prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **named: Any) -> None:
        entries = state_dict | self._turned(state_dict, prefix)
        pairs = self._quantized_entries(entries, prefix)
        given = [short for short in self._WEIGHTS if prefix + short in entries]
        for short in given:
            name = prefix + short
            if self._holds(short):
                pair = pairs.get(short) or quantize_like(entries[name], self._pair(short))
                self._make_room_for(short, pair)
                entries[name], entries[f"{name}_scale_inv"] = pair
            elif short in pairs:
                data, scales = pairs[short]
                entries[name] = values_of((data, scales.to(data.device))).to(getattr(self, short).dtype)
                del entries[f"{name}_scale_inv"]
        super()._load_from_state_dict(entries, prefix, *others, **named)
        if given and self._holds(given[0]) and len(pairs) in (0, len(self._WEIGHTS)):
            self._loaded_in_fp8 = bool(pairs)
