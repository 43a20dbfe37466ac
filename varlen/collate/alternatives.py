"""What only a field with `each` needs: drawing some of a sample's alternatives, and keeping them apart."""

from __future__ import annotations

from contextlib import suppress
from itertools import combinations

import numpy as np

from varlen._util.draws import RowKeys, mix
from varlen.collate.gather import read, take
from varlen.collate.work import GroupRows
from varlen.errors import Rejection, SampleError
from varlen.layout.columns import Faults
from varlen.layout.marks import step_numbers
from varlen.layout.truncation import Truncation


def sampled_rows(rows: GroupRows, most: int, keys: RowKeys | None) -> GroupRows:
    """At most `most` rows of each sample, in their order: drawn with the sample's key, or without keys the first."""
    chosen = rows.by_sample(range(len(rows.columns[0].lengths)))
    for sample, own in enumerate(chosen):
        if keys and len(own) > most:
            draws = mix(np.uint64(keys.one(sample)), np.arange(len(own), dtype=np.uint64))
            chosen[sample] = (own[0] + np.sort(np.argsort(draws)[:most])).tolist()
    return rows.with_alternatives([own[:most] for own in chosen])


def equal_after_cut(rows: GroupRows, truncation: Truncation, by_key: bool) -> Faults:
    """Reject the samples with rows that are compared with one another, and that differ only in what is cut off.

    Rows are compared if they come `by_key`, as chosen and rejected do, or if they share a prompt.
    """
    column, cuts = rows.columns[0], truncation.cuts
    faults: Faults = {}

    def are_equal(pair: tuple[int, int], cut: bool, start: int = 0) -> bool:
        kept = [step_numbers(cuts.get(row) if cut else None, column.lengths[row])[start:] for row in pair]
        one, other = (read(take(column.values[row], steps)) for row, steps in zip(pair, kept))
        return np.array_equal(one, other)

    for own in rows.by_sample(range(len(column.lengths))):
        for one, other in combinations(own, 2):
            is_cut = truncation.lengths[one] == truncation.lengths[other] and (one in cuts or other in cuts)
            if is_cut and (by_key or column.text_marks_at(one).alternative is not None):
                pair = one, other
                with suppress(SampleError):  # fill reports a value that is no ids
                    # Answers come last, so a look at the ends tells most pairs apart.
                    if are_equal(pair, True, -8) and are_equal(pair, True) and not are_equal(pair, False):
                        cause = "two of its answers are equal after the cut. Raise length.max, or set length.cut_first"
                        faults[one] = Rejection(cause, "too_long")
    return faults
