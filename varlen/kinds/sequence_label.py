"""Labels that are a sequence: tags under tokens, a translation, a CTC transcript."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from varlen.errors import SampleError
from varlen.kinds.base import Setup, register_kind
from varlen.kinds.label import Classes
from varlen.kinds.tokens import Tokens
from varlen.layout.columns import UNMARKED, Column, Faults, Marks, each
from varlen.recipe.schema import Field


@register_kind("sequence_label")
class SequenceLabel(Tokens):
    pad = -100
    accepts = Tokens.accepts | {"classes", "ctc", "decoder_start", "decoder_pad"}

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._classes = Classes(field.classes) if field.classes else None

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        faults: Faults = {}
        if self._classes:
            values = each(self._classes.id, values, faults, [])
            types = set(map(type, values))
        column = super().read_column(values, types)
        column.faults.update(faults)
        if self.field.ctc:
            pairs = list(zip(column.values, column.marks or [UNMARKED] * len(values)))
            column.marks = each(self._count_repeats, pairs, column.faults, UNMARKED)
        return column

    def _count_repeats(self, sample: tuple[Any, Marks]) -> Marks:
        labels, blank = self._exact(sample[0]), self.field.ctc.blank if self.field.ctc else None
        if (labels == blank).any():
            raise SampleError(
                f"its labels hold the id {blank}, which is CTC's blank; number them from another id, or set ctc.blank",
                "out_of_range",
            )
        return replace(sample[1], repeats=int((labels[1:] == labels[:-1]).sum()))
