"""The names that transformers gives a model's tensors in a checkpoint, which are often not those of its state dict."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gemmsmith.nn._experts import EXPERT_WEIGHTS

_EXPERT_SCALES = tuple(f"{name}_scale_inv" for name in EXPERT_WEIGHTS)


class SavedName(NamedTuple):
    name: str
    is_rearranged: bool = False  # joined with other tensors, split, transposed or permuted
    is_split_by_expert: bool = False  # and changed in no other way


class CheckpointNames:
    """Follows names through the conversions that loading applies, and that saving undoes.

    Attributes:
        conversions: Those for saving to undo. They are the model's own until a method changes them.
    """

    def __init__(self, model: Any, original_format: bool = True) -> None:
        self._on_loading = _usual_conversions(model)
        used = getattr(model, "_weight_conversions", None)
        # Undoing a conversion that dequantised would quantise again, behind the config's back.
        if used is None or any(hasattr(step, "hf_quantizer") for each in used for step in _steps(each)):
            # A model that was never loaded had no prefix removed, and so gets none back.
            used = [each for each in self._on_loading if type(each).__name__ != "PrefixChange"]
        # Such a transposition acts only on a shape that is not the model's, so saving has nothing to undo.
        used = [each for each in used if [getattr(step, "check_dims", False) for step in _steps(each)] != [True]]
        self.conversions: list[Any] = used if original_format else []

    @property
    def splits_a_weight(self) -> bool:
        """Whether loading makes several weights of one. transformers cannot dequantise such a family at all."""
        return any(
            _steps(each) and len(each.target_patterns) > 1 and each.source_patterns[0].endswith(".weight")
            for each in self._on_loading
        )

    def split_scales_with_experts(self) -> None:
        """transformers saves stacked experts one by one, but would leave their scales stacked, where nothing looks."""
        if not any(_splits(each, _EXPERT_SCALES) for each in self.conversions):
            self.conversions += [_for_scales(each) for each in self.conversions if _splits(each, EXPERT_WEIGHTS)]

    def keep_experts_stacked(self) -> None:
        self.conversions = [each for each in self.conversions if not _splits(each, EXPERT_WEIGHTS + _EXPERT_SCALES)]

    def as_saved(self, keys: Iterable[str]) -> dict[str, SavedName]:
        """Some renamings depend on the keys that came before, so this takes all the keys of a state dict."""
        undoing = [(each, each.reverse_transform()) for each in reversed(self.conversions)]
        converters = [(each, inverse) for each, inverse in undoing if _steps(each)]
        renamings = [inverse for each, inverse in undoing if not _steps(each)]

        def follow(key: str) -> SavedName:
            for each, inverse in converters:
                name, pattern = inverse.rename_source_key(key)
                if pattern is not None:
                    return SavedName(_renamed(name, renamings), True, _splits(each, EXPERT_WEIGHTS + _EXPERT_SCALES))
            return SavedName(_renamed(key, renamings))

        return {key: follow(key) for key in sorted(keys)}

    def as_read(self, entry: str) -> tuple[str, str]:
        """What loading makes of an entry of `modules_to_not_convert`. Later releases rename it with a dot appended."""
        return _renamed(entry, self._on_loading), _renamed(f"{entry}.", self._on_loading).removesuffix(".")


def _usual_conversions(model: Any) -> list[Any]:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before transformers 5, which saves tensors as they are
        return []
    return list(get_model_conversion_mapping(model, add_legacy=False))


def _renamed(name: str, conversions: Iterable[Any]) -> str:
    for conversion in conversions:
        name, _ = conversion.rename_source_key(name)
    return name


def _steps(conversion: Any) -> list[Any]:
    """The operations of a conversion. One that only renames a tensor has none."""
    return list(getattr(conversion, "operations", ()))


def _splits(conversion: Any, names: tuple[str, ...]) -> bool:
    """Whether loading builds the stacks `names` from a matrix for each expert and projection."""
    steps = [type(step.merge if isinstance(step, _KeepingGrids) else step).__name__ for step in _steps(conversion)]
    return steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) and all(
        target.endswith(names) for target in conversion.target_patterns
    )


class _KeepingGrids(NamedTuple):
    """Undoes `merge` for scales. transformers 5.17 would also squeeze a grid that is one block high or wide."""

    merge: Any

    @property
    def reverse_op(self) -> "_KeepingGrids":
        return self

    def convert(self, stacks: dict[str, Any], **others: Any) -> dict[str, Any]:
        stack = next(iter(stacks.values()))
        grid = (stack[0] if isinstance(stack, list) else stack).shape[1:]
        return {name: scales.reshape(grid) for name, scales in self.merge.reverse_op.convert(stacks, **others).items()}


def _for_scales(split: Any) -> Any:
    sources = [f"{pattern}_scale_inv" for pattern in split.source_patterns]
    targets = [f"{pattern}_scale_inv" for pattern in split.target_patterns]
    merge, *rest = _steps(split)
    twin = type(split)(source_patterns=sources, target_patterns=targets, operations=[_KeepingGrids(merge), *rest])
    for name in ("scope_prefix", "base_model_prefix"):  # only in later versions
        if hasattr(split, name):
            setattr(twin, name, getattr(split, name))
    return twin
