"""What the rule modules share: a checker that knows its dotted key and which keys were written."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from varlen.errors import RecipeError, brief


class Rules:
    """Checks one mapping of a recipe, as it was written."""

    def __init__(self, where: str, written: dict[str, Any]) -> None:
        self.where = where
        self._written = written

    def value(self, key: str) -> object:
        """What was written under the dotted `key`, or None."""
        value: object = self._written
        for part in key.split("."):
            if isinstance(value, list) and part.isdigit():
                value = value[int(part)]
            else:
                value = value.get(part) if isinstance(value, dict) else None
        return value

    def need(self, holds: object, key: str, message: str) -> None:
        """Unless this `holds`, refuse the dotted `key`, or with an empty one the whole mapping."""
        if not holds:
            found = "" if self.value(key) is None else f"found {brief(self.value(key))}; "
            raise RecipeError(f"{self.where}.{key}".removesuffix(".") + f": {found}{message}")

    def only_if(self, used: object, keys: Iterable[str], why: str) -> None:
        """Refuse each of `keys` that was written, unless it is `used`."""
        for key in keys:
            self.need(used or self.value(key) is None, key, f"it has no effect {why}. Remove it")

    def warn_if(self, idle: object, key: str, why: str) -> None:
        """Warn of a key that has no effect, where refusing it would break a recipe that has always loaded."""
        if idle:
            warnings.warn(f"{self.where}.{key}: it has no effect {why}. Remove it", stacklevel=2)


def fits(value: float, dtype: str) -> bool:
    """Whether `dtype` holds `value`. A float dtype may round it, but not to infinity."""
    kind = getattr(torch, dtype)
    special = isinstance(value, float) and not math.isfinite(value)
    if kind.is_floating_point:
        return special or abs(value) <= torch.finfo(kind).max
    low, high = (0, 1) if dtype == "bool" else (torch.iinfo(kind).min, torch.iinfo(kind).max)
    return not special and value == int(value) and low <= value <= high
