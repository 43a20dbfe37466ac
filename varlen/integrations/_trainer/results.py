"""A batch's results by sample, and those of many samples as the Trainer returns them: one row for each, in order.

A sample with alternatives has a row for each of them. A split sample gets the row that it would have unsplit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from varlen.batch import Batch, contents_of
from varlen.errors import RecipeError
from varlen.recipe.schema import Recipe


class _Part(NamedTuple):
    """What one tensor holds for a sample or a piece: its rows, or its values for these `steps` of `length`."""

    values: Tensor
    steps: Tensor | None = None
    length: int = 0


Entry = tuple[int, int, list[_Part]]
"""A sample's index, the number of its piece, and its part of each tensor."""


class Results:
    """Takes nested tensors, named as in an `EvalPrediction`, apart and together again.

    Attributes:
        split: the field that is split into pieces, if any.
        averages: scores are averaged where pieces overlap. A language model's overlap is only context, so there each
            token has the values of its first piece.
    """

    def __init__(self, recipe: Recipe, label_names: Sequence[str]) -> None:
        self.split = next((name for name, field in recipe.fields.items() if field.length.splits), "")
        self._label_names = label_names
        self._kinds = {name: recipe.fields[name].kind for name in label_names if name in recipe.fields}
        self.averages = bool(self.split) and not recipe.fields[self.split].option("targets")

    def entries(self, batch: Batch, results: Mapping[str, Any]) -> list[Entry]:
        self._structure, columns = recursively_apply(lambda _: torch.empty(0), results), []
        for name, nested in results.items():
            tensors: list[Tensor] = []
            recursively_apply(lambda tensor, add=tensors.append: add(torch.atleast_1d(tensor.detach().cpu())), nested)
            for at, tensor in enumerate(tensors):
                key = self._label_names[at] if self.split and name == "label_ids" else name
                columns.append(self._pieces(batch, tensor, key) if self.split else _rows(batch, tensor))
        numbers = [number for number, _ in contents_of(batch, "pieces").pieces or [(0, 1)] * batch.size]
        return list(zip(batch.indices or (), numbers, map(list, zip(*columns))))

    def _pieces(self, batch: Batch, tensor: Tensor, name: str) -> list[_Part]:
        with_steps = contents_of(batch, "pieces").axes
        if self._kinds.get(name) == "span":  # a position in the piece becomes one in the sample
            pieces = zip(batch.steps(self.split), tensor.tolist())
            return [_Part(torch.tensor([steps[at] if at >= 0 else at])) for (_, steps), at in pieces]
        by_piece = name == "losses" or ("label" in self._kinds.values() and name not in ("inputs", *with_steps))
        for key in () if by_piece else (name, *self._label_names, self.split):
            if key in with_steps and tensor.shape[:2] == batch[key].shape[:2]:
                rows = zip(batch.unpad(tensor, like=key), batch.steps(key))
                return [_Part(row.clone(), torch.tensor(steps[: len(row)]), length) for row, (length, steps) in rows]
        if not (by_piece or self.averages) or len(tensor) != batch.size or tensor.ndim > 2:
            raise RecipeError(
                f"fields.{self.split}.length.policy: split needs a value for each piece or for each of its steps, and "
                f"the {name} have the shape {list(tensor.shape)}. Run the model over build_loader(..., train=False) "
                "and join its outputs with varlen.Merger"
            )
        return _rows(batch, tensor)

    def joined(self, entries: Sequence[Entry]) -> dict[str, Any]:
        """The results of these entries' samples in data set order, padded with -100."""
        by_sample = defaultdict(list)
        for index, _, parts in sorted(entries, key=lambda entry: entry[:2]):
            by_sample[index].append(parts)
        tensors = map(_padded, zip(*([self._merged(parts) for parts in zip(*own)] for own in by_sample.values())))
        return recursively_apply(lambda _: next(tensors), self._structure)

    def _merged(self, parts: Sequence[_Part]) -> Tensor:
        first = parts[0]
        if first.steps is None:
            values = torch.cat([part.values for part in parts])
            if not self.split:
                return values
            return values.mean(0, True) if values.is_floating_point() else values.amax(0, True)  # no span is 0
        row = first.values.new_full((first.length, *first.values.shape[1:]), -100)
        total, count = torch.zeros_like(row), torch.zeros_like(row)
        for values, steps, _ in parts:
            if self.averages and row.is_floating_point():
                total[steps], count[steps] = total[steps] + values, count[steps] + 1
                row[steps] = total[steps] / count[steps]
            else:
                row[steps] = torch.where(row[steps] == -100, values, row[steps])
        return row[None]


def _rows(batch: Batch, tensor: Tensor) -> list[_Part]:
    """A tensor whose rows are not those of the samples, such as a mixture's router logits, goes with the first."""
    layouts = contents_of(batch, "rows").fields.values()
    owners = next((layout.owners for layout in layouts if layout.owners and len(layout.owners) == len(tensor)), None)
    places = torch.tensor(owners or (range(batch.size) if len(tensor) == batch.size else [0] * len(tensor)))
    return [_Part(tensor[places == place]) for place in range(batch.size)]


def _padded(rows: Sequence[Tensor]) -> Tensor:
    if rows[0].ndim == 1:
        return torch.cat(list(rows))
    return pad_sequence([row for own in rows for row in own], batch_first=True, padding_value=-100)
