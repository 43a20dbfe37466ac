"""One call's samples on their way through the stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, compress, pairwise, repeat
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from varlen._util.draws import Draws, RowKeys
from varlen.errors import Rejection, SampleError
from varlen.layout.columns import Column, Faults
from varlen.layout.truncation import Pieces, Truncation

_T = TypeVar("_T")


@dataclass(slots=True, eq=False)
class GroupRows:
    """One group's part of a batch on its way. A row is a sample, a piece of one, or one of its alternatives.

    Attributes:
        columns: the leader's, and then each follower's.
        truncation: None until the group is truncated, and for a label.
        owners: with `each`, the sample that each row belongs to; None where each sample has one row.
    """

    columns: list[Column]
    truncation: Truncation | None = None
    owners: list[int] | None = None

    def by_sample(self, values: Sequence[_T]) -> list[Sequence[_T]]:
        """The `values` of each sample's rows."""
        counts = self.columns[0].counts or repeat(1, len(values))
        return [values[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]

    def select(self, samples: Sequence[int]) -> GroupRows:
        """The rows of `samples`, which may repeat."""
        if self.columns[0].counts is None:
            return self.with_rows(samples, None, None)
        own = self.by_sample(range(len(self.columns[0].lengths)))
        return self.with_alternatives([own[at] for at in samples])

    def with_alternatives(self, chosen: Sequence[Sequence[int]]) -> GroupRows:
        """With `each`: these rows for each sample."""
        counts = list(map(len, chosen))
        return self.with_rows(list(chain.from_iterable(chosen)), counts, owners_of(counts))

    def key_by_key(self) -> GroupRows:
        """The same rows with every sample's first alternative first, then every second, and so on."""
        counts, owners = self.columns[0].counts or [], self.owners or []
        keys = max(counts, default=0)
        rows = [row for key in range(keys) for row in range(key, len(owners), keys)]
        return self.with_rows(rows, counts, [owners[row] for row in rows])

    def with_rows(self, rows: Sequence[int], counts: list[int] | None, owners: list[int] | None) -> GroupRows:
        columns = [column.select(rows, counts) for column in self.columns]
        return GroupRows(columns, self.truncation and self.truncation.select(rows), owners)


def owners_of(counts: list[int]) -> list[int]:
    return list(chain.from_iterable(map(repeat, range(len(counts)), counts)))


class Work:
    """What is known so far of the samples of one call. An entry is a sample, or after the split, a piece of one.

    Attributes:
        given: how many samples the call was given.
        indices: their indices in the data set, if those are known.
        kept: each entry's sample, as its position among those given.
        pieces: after the split, each entry's number among its sample's pieces.
        rows: under `packing: concat`, each entry's row. `cropped` then counts the samples that their policy cut.
        parts: under `packing: concat`, those that were asked for. A store that reads only their steps sets it.
        groups: each field group's rows, by the name of its leader.
        faults: what is wrong with a sample, by its position. Its entries stay until `drop_faulty`.
    """

    def __init__(self, given: int, indices: Sequence[int] | None, draws: Draws) -> None:
        self.given, self.indices, self.draws = given, indices, draws
        self.kept: Sequence[int] = range(given)
        self.groups: dict[str, GroupRows] = {}
        self.faults: Faults = {}
        self.pieces: list[int] | None = None
        self.rows: list[int] | None = None
        self.parts: Pieces | None = None
        self.cropped = 0

    def add_faults(self, field: str | None, faults: Faults, owners: Sequence[int] | None = None) -> None:
        """Note faults, which are by entry, or with `owners` by row.

        A sample keeps its first fault, except that an error outranks a rejection.
        """
        for at, fault in faults.items():
            position = self.kept[at if owners is None else owners[at]]
            known = self.faults.get(position)
            if known is None or (isinstance(known, Rejection) and not isinstance(fault, Rejection)):
                index = None if self.indices is None else int(self.indices[position])
                kind = Rejection if isinstance(fault, Rejection) else SampleError
                self.faults[position] = kind(fault.cause, fault.reason, field, position, index)
                self.faults[position].__cause__ = fault.__cause__

    def drop_faulty(self) -> None:
        if self.faults:
            self.select([at for at, position in enumerate(self.kept) if position not in self.faults])

    def select(self, entries: Sequence[int]) -> None:
        """Go on with these entries, in this order. One that is named twice is repeated in every field."""
        self.kept = [self.kept[at] for at in entries]
        self.pieces = self.pieces and [self.pieces[at] for at in entries]
        self.rows = self.rows and [self.rows[at] for at in entries]
        self.groups = {name: rows.select(entries) for name, rows in self.groups.items()}

    def select_pieces(self, asked: Pieces) -> Pieces:
        """Go on with an entry for each of these pieces whose sample is left, and return those."""
        entry_of = {position: entry for entry, position in enumerate(self.kept)}
        is_left = [position in entry_of for position in asked.samples]
        left = Pieces._make(each and list(compress(each, is_left)) for each in asked)
        self.select([entry_of[position] for position in left.samples])
        return left

    def by_position(self, amounts: ArrayLike, dtype: DTypeLike = np.int64) -> np.ndarray:
        """Before the split: an amount for each entry, as one for each given sample. Those that are gone get 0."""
        if len(self.kept) == self.given and type(amounts) is list:
            return np.fromiter(amounts, dtype, self.given)
        array = np.zeros(self.given, dtype)
        array[self.kept if len(self.kept) < self.given else ...] = amounts
        return array

    def keys(self, name: str, rows: GroupRows) -> RowKeys:
        """The random key of each of a group's rows."""
        if rows.owners is None:
            return RowKeys(self.draws, name, self.kept, self.pieces)
        seen, numbers = [0] * len(self.kept), []
        for owner in rows.owners:
            numbers.append(seen[owner])
            seen[owner] += 1
        return RowKeys(self.draws, name, [self.kept[owner] for owner in rows.owners], numbers)
