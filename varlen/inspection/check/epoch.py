"""An epoch's batches, worked out from lengths alone: their shapes, their bytes and their padding."""

from __future__ import annotations

import dataclasses
import math
from array import array
from typing import Any

import numpy as np
import torch

from varlen._util import limits
from varlen.batch import layout_of
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.inspection.check.report import Findings
from varlen.inspection.chunks import Chunk
from varlen.inspection.lengths import quantiles
from varlen.layout.place import Placement
from varlen.sampling.batches import Batches
from varlen.sampling.items import Items
from varlen.sampling.planner import EpochPlanner

_USUAL_BATCH = 32


class Epoch:
    """Keeps 4 bytes for each kept sample and field, which is all that `check` holds of the data."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._fields = pipeline.recipe.fields
        leaders = [member for member in pipeline.fields.values() if member.leads]
        self._indices = array("I")
        self._lengths = {member.name: array("I") for member in leaders}
        planar = [member for member in leaders if member.kind.spatial_axes > 0]
        self._planes = {member.name: array("I") for member in planar}
        # For each output: its leading field, the bytes of one unit, and how many of its axes are that field's width.
        self._outputs: dict[str, tuple[str | None, int, int, bool]] = {}
        self._padding: dict[str, float] = {}

    def add(self, chunk: Chunk) -> None:
        self._indices.extend(chunk.indices)
        for name, lengths in self._lengths.items():
            lengths.extend(layout_of(chunk.batch, name).place.sizes)
        for name, planes in self._planes.items():
            for stack in chunk.batch.unpad(name):
                planes.extend(self._fields[name].crop_or_pad or stack.shape[-2:])
        for field in self._fields.values():
            for key in (field.name, *field.extras):
                if isinstance(value := chunk.batch.get(key), torch.Tensor) and value.numel():
                    self._outputs[key] = self._describe(chunk, key, field.follows or field.name, field.extras.get(key))

    def _describe(self, chunk: Chunk, key: str, leader: str, extra: str | None) -> tuple[str | None, int, int, bool]:
        value = chunk.batch[key]
        if extra == "attention":
            square = self._pipeline.recipe.batching.pack is not None or value.shape[2] > 1
            return leader, value.element_size(), 1 + square, False
        if extra == "cu_seqlens":
            return leader, value.element_size(), -1, False
        if key not in chunk.pipeline.axes:
            return None, value.element_size() * math.prod(value.shape[1:]), 0, False
        _, axis, has_plane = chunk.pipeline.axes[key]
        step = value.movedim(axis, 1).shape[2:]
        planar = has_plane and leader in self._planes and len(step) >= 2
        return leader, value.element_size() * math.prod(step[:-2] if planar else step), 1, planar

    def statistics(self, name: str) -> dict[str, Any]:
        """A sequence field's lengths after the policy, and its padding once `plan` has run."""
        leader = self._fields[name].follows or name
        return {"lengths": quantiles(np.asarray(self._lengths[leader])), "padding_rate": self._padding.get(leader)}

    def plan(self, findings: Findings) -> dict[str, Any]:
        """Plan the first epoch as `build_loader` does; with no `batching`, as a shuffling `DataLoader` would."""
        batching, assumed = self._pipeline.recipe.batching, None
        if not batching.batch_size and not batching.max_tokens:
            plain = batching == type(batching)(by=batching.by)
            batching = dataclasses.replace(
                batching, batch_size=_USUAL_BATCH, max_padding=1 if plain else batching.max_padding
            )
            assumed = f"{'random ' * plain}batches of {_USUAL_BATCH}, since the recipe sets no size"
        summary = {"count": 0, "shapes": 0, "largest_bytes": 0, "assumed": assumed}
        lengths = np.array(
            [self._lengths[name] for name in batching.by] or [array("I", [1]) * len(self._indices)], dtype=np.int32
        )
        widths = lengths.copy()
        for row, name in zip(widths, batching.by if batching.pack is None else ()):
            row[:] = self._pipeline.widths(name, row)
        over = widths.sum(axis=0) > (batching.max_tokens or np.inf)
        for at in np.flatnonzero(over).tolist():
            message = (
                f"it is {widths[:, at].sum()} steps wide, and batching.max_tokens is {batching.max_tokens}, "
                f"so it fits in no batch. Raise max_tokens, or set length.max with a policy "
                f"that shortens or rejects"
            )
            findings.add("error", "over_budget", " + ".join(batching.by), self._indices[at], message)
        if over.all():
            return summary
        try:
            planner = EpochPlanner(
                batching, Items(lengths, widths, over.astype(np.uint8)), (self._pipeline.recipe.seed,)
            )
            batches = planner.plan(0, 0, 1).batches
        except VarlenError as error:
            findings.add("error", "batching", None, None, str(error))
            return summary
        return summary | self._walk(batches, findings)

    def _walk(self, batches: Batches, findings: Findings) -> dict[str, int]:
        lengths = {name: np.asarray(each) for name, each in self._lengths.items()}
        planes = {name: np.asarray(each).reshape(-1, 2) for name, each in self._planes.items()}
        placers = {name: placer for name in lengths if (placer := self._pipeline.group_of[name].placer)}
        steps = {name: [0, 0] for name in lengths}
        shapes, count, largest, where = set(), 0, 0, 0
        for start, stop in zip(batches.starts, batches.stops):
            members = batches.items[start:stop]
            places = {name: placer.place(lengths[name][members].tolist()) for name, placer in placers.items()}
            sizes = {name: tuple(each[members].max(axis=0).tolist()) for name, each in planes.items()}
            for name, place in places.items():
                steps[name][0] += sum(place.filled)
                steps[name][1] += place.rows * place.width
            singles = len(members) * any(leader is None for leader, *_ in self._outputs.values())
            shapes.add((singles, *((place.rows, place.width) for place in places.values()), *sizes.values()))
            count += 1
            if (size := self._bytes(len(members), places, sizes)) > largest:
                largest, where = size, max(members, key=lambda at: sum(int(each[at]) for each in lengths.values()))
        if largest > limits.BATCH_BYTES.value:
            message = limits.BATCH_BYTES.refusal("the largest batch, which holds this sample,", largest)
            findings.add(
                "warning",
                "too_large",
                None,
                self._indices[where],
                f"{message}; else lower batching.batch_size or length.max",
            )
        self._padding = {name: 1 - real / total if total else 0.0 for name, (real, total) in steps.items()}
        return {"count": count, "shapes": len(shapes), "largest_bytes": largest}

    def _bytes(self, samples: int, places: dict[str, Placement], planes: dict[str, tuple[int, ...]]) -> int:
        total = 0
        for leader, unit, axes, planar in self._outputs.values():
            if leader is None:
                total += unit * samples
            elif axes < 0:  # offsets
                total += unit * (len(places[leader].stretches()) + 1)
            else:
                plane = math.prod(planes[leader]) if planar else 1
                total += unit * places[leader].rows * places[leader].width ** axes * plane
        return total
