"""Anything else that should travel with the batch."""

from __future__ import annotations

from typing import Any

from varlen.kinds.base import Kind, register_kind
from varlen.layout.columns import Column, Faults, each


@register_kind("meta")
class Meta(Kind):
    """With no dtype, the values are never filled into an array: the batch gets a list of them."""

    dtype = None
    sequence = False
    accepts = frozenset({"kind", "key", "optional"})

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        faults: Faults = {}
        if self._transform:
            values = each(self._transform, values, faults, None)
        return Column(values, [1] * len(values), None, faults)
