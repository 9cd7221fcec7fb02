"""Short lists of a model's layers."""

import collections
import re
from collections.abc import Mapping


def lines_by_kind(reasons: Mapping[str, str]) -> list[str]:
    """One indented line for all the layers that have the same reason, and differ only in their numbers."""
    kinds = collections.Counter((re.sub(r"\b\d+\b", "*", name), why) for name, why in reasons.items())
    return [f"  {name}{f' ({count})' if count > 1 else ''}: {why}" for (name, why), count in kinds.items()]
