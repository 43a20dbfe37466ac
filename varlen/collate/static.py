"""`batching.static_shapes`: filler rows bring a batch to the most rows that the budget allows at its width."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varlen.collate.derive import FieldResult
from varlen.collate.field import CompiledField
from varlen.errors import RecipeError, VarlenError
from varlen.kinds.classes import IGNORED_ID
from varlen.layout.contents import StepAxis
from varlen.layout.place import Placement
from varlen.recipe.batching import Batching
from varlen.sampling.budget import budget_of

_MASKS = ("mask", "int_mask", "int32_mask", "pixel_mask", "lengths")
_BY_SAMPLE = ("present", "grid", "sizes", "original_sizes")
# What a filler row holds in each extra. In any other, such as an attention mask, it repeats the batch's first row.
_BLANK = {
    **dict.fromkeys(("targets", "shift_labels"), IGNORED_ID),
    **dict.fromkeys((*_MASKS, "learned", "present", "positions", "segments", "seq_idx", "offsets"), 0),
    "padding_mask": 1,
    "word_ids": -1,
}
# A row without any step gives NaN in attention and in mean pooling. So a filler row's first step counts as real.
_FIRST_STEP = {**dict.fromkeys(_MASKS, 1), "padding_mask": 0}


class StaticShapes:
    """Completes the outputs of each batch."""

    def __init__(self, batching: Batching, fields: Mapping[str, CompiledField], axes: Mapping[str, StepAxis]) -> None:
        self._batching, self._budget, self._fields, self._axes = batching, budget_of(batching), fields, axes
        for member in fields.values():
            if cause := _obstacle(member, packed=self._budget.packed):
                raise RecipeError(f"fields.{member.name}: batching.static_shapes {cause}")

    def complete(self, outputs: dict[str, Any], results: dict[str, FieldResult], samples: int) -> None:
        """Add filler rows to the `outputs`, and note them in the placement of each sequence field's result."""
        rows = self._rows([self._width(results[name]) for name in self._batching.by])
        held = max((result.place.rows for result in results.values()), default=samples)
        if held > rows:
            raise VarlenError(
                f"batching.static_shapes: the samples need {held} rows, and the recipe's budget allows {rows}. "
                "Give the collator fewer samples, or let build_loader or collator.micro_batches form the batches"
            )
        entries = self._most_packed(samples) if self._budget.packed else rows
        for name, member in self._fields.items():
            if not member.field.dtype:
                continue
            outputs[name] = self._grown(outputs[name], name, rows if name in results else entries, member.kind.pad)
            for key, extra in member.field.extras.items():
                if extra == "max_seqlen":
                    outputs[key] = results[name].place.width
                elif extra == "cu_seqlens":
                    outputs[key] = _boundaries(outputs[key], results[name].place, rows, entries)
                elif isinstance(outputs.get(key), Tensor):
                    count = entries if extra in _BY_SAMPLE else rows
                    blank = member.kind.pad if extra == "copy" else _BLANK.get(extra)
                    outputs[key] = grown = self._grown(outputs[key], key, count, blank)
                    is_input = not (member.kind.holds_labels or self._budget.packed)
                    if extra == "padding_mask" or (extra in _FIRST_STEP and is_input):
                        (grown if grown.ndim == 1 else grown[:, 0])[held:] = _FIRST_STEP[extra]
        for result in results.values():
            result.place = replace(result.place, filled=result.place.filled + [0] * (rows - result.place.rows))

    def _width(self, result: FieldResult) -> int:
        """A row's steps, or under `max_pixels` its pixels."""
        return result.place.width * (math.prod(result.grid.shape[-2:]) if self._batching.max_pixels else 1)

    def _rows(self, widths: list[int]) -> int:
        if self._budget.packed:
            return self._budget.rows
        quadratic = self._batching.quadratic
        return self._budget.rows_in(sum(width * (width + quadratic) if quadratic else width for width in widths))

    def _most_packed(self, samples: int) -> int:
        most = self._batching.static_shapes
        if most is True:
            most = self._budget.rows * self._budget.tokens
        if samples > most:
            raise VarlenError(
                f"batching.static_shapes: a packed batch has {samples} samples, and there is room for {most}. "
                f"Set static_shapes to {2 * samples}"
            )
        return most

    def _grown(self, tensor: Tensor, key: str, rows: int, blank: float | None) -> Tensor:
        time_first = key in self._axes and self._axes[key].axis % tensor.ndim == 0
        axis = int(time_first)
        if tensor.shape[axis] == rows:
            return tensor
        shape = (*tensor.shape[:axis], rows - tensor.shape[axis], *tensor.shape[axis + 1 :])
        fillers = tensor.narrow(axis, 0, 1).expand(shape) if blank is None else tensor.new_full(shape, blank)
        return torch.cat([tensor, fillers], axis)


def _boundaries(real: Tensor, place: Placement, rows: int, most_samples: int) -> Tensor:
    """`cu_seqlens` with a sequence for each filler row, and then empty ones. Each row's padding is one more."""
    boundaries = np.full(most_samples + rows + 1, rows * place.width, np.int32)
    used = np.append(real.numpy(), np.arange(place.rows + 1, rows) * place.width)
    boundaries[: len(used)] = used
    return torch.from_numpy(boundaries)


def _obstacle(member: CompiledField, packed: bool) -> str | None:
    """Why this field's shapes cannot be static, or why a loss could not ignore its filler rows."""
    field, kind = member.field, member.kind
    if field.alternatives:
        return (
            "cannot go with each, because a loss over a sample's rows would count the filler rows. Remove one of them"
        )
    if field.option("ctc") or member.in_batch:
        return "cannot go with CTC labels or spans, whose losses would count the filler rows. Remove static_shapes"
    if member.pictures:
        return "cannot go with a chat's pictures, whose number varies. Remove static_shapes"
    if member.leads and not (packed or kind.one_step or field.fixed_width or field.pad.to != "longest"):
        return "needs the widths to choose from. Give this field, say, length: {max: 512} and pad: {to: [128, 512]}"
    if member.leads and kind.spatial_axes and not (kind.planes.fixed or kind.planes.buckets):
        return "needs the heights and widths to choose from. Set crop_or_pad or size.buckets in this field"
    if kind.holds_labels and not kind.sequence and kind.pad != IGNORED_ID and not field.optional:
        return (
            f"adds filler rows, and a {field.dtype} label has no value that losses ignore. Set optional: true, and "
            f"take the loss where {field.name}_present is true"
        )
    return None
