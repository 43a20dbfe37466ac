"""`show`: one batch, and for each of its steps where it came from."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from varlen._util.extras import require
from varlen.batch import Batch
from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.errors import DataError, Rejection, VarlenError
from varlen.inspection.chunks import Chunk, FieldRows
from varlen.inspection.data import Data, Numbered, imported
from varlen.inspection.show.samples import SampleView, sample_views
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

_SOUGHT = 500  # samples among which those of one bucket are sought


@dataclass(frozen=True)
class View:
    """One batch, made to be looked at.

    Attributes:
        places: where each of the batch's samples is in the data, such as `line 17`.
        left_out: the place and the cause of each sample that the recipe rejected.
    """

    batch: Batch
    recipe: Recipe
    places: list[str]
    left_out: list[tuple[str, str]]
    _fields: dict[str, list[SampleView]]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw tokens, frames and slices, with what is padding and what was cut, as PNG, SVG or PDF."""
        if not os.fspath(path).lower().endswith((".png", ".svg", ".pdf", ".jpg")):
            raise VarlenError(f"{os.fspath(path)}: name the picture .png, .svg, .pdf or .jpg")
        if not self._fields:
            raise VarlenError("there is nothing to draw: the batch is empty, or the recipe has no sequence field")
        require("matplotlib", "cli", "Drawing a batch")
        from varlen.inspection.show.picture import draw

        draw(self.batch, self._fields, os.fspath(path))


def show(
    cfg: Config,
    data: object,
    *,
    samples: int = 4,
    start: int = 0,
    tokenizer: object = None,
    processor: object = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    augment: Augments | None = None,
) -> View:
    """Collate `samples` samples of `data`, from the index `start`.

    The other arguments are those of `check`. A sample that would stop training raises a `VarlenError`
    that names its line. Where pictures have `size.buckets`, the samples are those of the first one's bucket.

    >>> view = show({"fields": {"ids": {"kind": "text"}}}, [[5, 6], [7]])
    >>> view.batch["ids"].tolist(), view.places
    ([[5, 6], [7, 0]], ['sample 0', 'sample 1'])
    """
    data = imported(data)
    recipe = load_recipe(cfg)
    source = Data(data, recipe, root)
    pipeline = Pipeline(recipe, tokenizer, source.root, transforms, processor=processor, augment=augment)
    row = recipe.batching.pack if isinstance(recipe.batching.pack, int) and pipeline.concat else sys.maxsize
    some = _of_one_bucket(pipeline, source.chunks(1, start, row), samples)
    if not some:
        raise DataError(f"there is no sample at the index {start}. Give more data, or start earlier", None, source.name)
    chunk, left_out = Chunk(pipeline, some), []
    for fault in chunk.faults:
        place = source.place(fault.index or 0)
        cause = f"field {fault.field!r}: {fault.cause}" if fault.field else fault.cause
        if recipe.on_error == "raise" and not isinstance(fault, Rejection):
            raise DataError(cause, None, f"{source.name}, {place}")
        left_out.append((place, cause))
    places = list(map(source.place, chunk.indices))
    names = [name for name, member in pipeline.fields.items() if member.kind.sequence and places]
    fields = {name: views for name in names if (views := sample_views(FieldRows(chunk, name), places))}
    return View(chunk.batch, recipe, places, left_out, fields)


def _of_one_bucket(pipeline: Pipeline, singles: Iterator[Numbered], count: int) -> Numbered:
    """The first `count` samples that may share a batch. Those that are rejected stay, to be named."""
    bucketed = [name for name, member in pipeline.fields.items() if member.kind.planes.buckets]
    some, first = [], None
    for one in itertools.islice(singles, _SOUGHT if bucketed else count):
        batch = Chunk(pipeline, one).batch if bucketed else None
        planes = [batch[name].shape[-2:] for name in bucketed] if batch and batch.size else None
        first = first or planes
        if planes in (None, first):
            some += one
        if len(some) == count:
            break
    return some
