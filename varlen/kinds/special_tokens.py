"""The special tokens that open and close a sample."""

from __future__ import annotations

import numpy as np

from varlen._util.arrays import cast_exactly
from varlen.io.ragged import Ragged
from varlen.io.source import Source, Steps
from varlen.layout.columns import Column
from varlen.layout.marks import TextMarks, step_numbers

INT64 = np.dtype(np.int64)


class SpecialTokens:
    """The special tokens before and behind a sample. A sample that has `bos` or `eos` already gets no second one."""

    def __init__(self, head: tuple[int, ...], tail: tuple[int, ...], bos: int | None, eos: int | None) -> None:
        self.head, self.tail, self.bos, self.eos = head, tail, bos, eos
        self.marks = TextMarks(len(head), len(tail))

    def content(self, ids: list[int] | np.ndarray) -> slice:
        """The steps of `ids` between their own BOS and EOS."""
        stop = len(ids) - bool(self.eos is not None and len(ids) and ids[-1] == self.eos)
        return slice(int(self.bos is not None and stop > 0 and ids[0] == self.bos), stop)

    def around_once(self, ids: list[int]) -> list[int]:
        own = ids[self.content(ids)] if ids and (ids[0] == self.bos or ids[-1] == self.eos) else ids
        return [*self.head, *own, *self.tail] if self.head or self.tail else own

    def around(self, ids: list[int] | np.ndarray, lazily_over: int | None = None) -> list[int] | np.ndarray | Source:
        """The ids with these tokens around them. An array over `lazily_over`, which will be cut, is not copied."""
        if not self.head and not self.tail:
            return ids
        if isinstance(ids, list):
            return [*self.head, *ids, *self.tail]
        head, tail = np.array(self.head, INT64), np.array(self.tail, INT64)
        if lazily_over and len(ids) > lazily_over:
            return _Joined(head, ids, tail)
        return np.concatenate((head, cast_exactly(ids, INT64), tail))

    def around_all(self, ids: Ragged, lazily_over: int | None) -> Column | None:
        """`around` for a flat column, which stays flat. None where its values must be taken one by one."""
        if not self.head and not self.tail:
            return Column(ids, ids.lengths)
        is_long = lazily_over and max(ids.lengths, default=0) > lazily_over
        if is_long or (joined := ids.between(self.head, self.tail)) is None or ids.has_at_an_end(self.bos, self.eos):
            return None
        return Column(joined, joined.lengths, [self.marks] * len(joined))

    def offsets(self, *spans: np.ndarray) -> np.ndarray:
        """The characters of a sample's tokens, end to end, with 0, 0 for these tokens around them."""
        head, tail = (np.zeros((len(own), 2), np.int32) for own in (self.head, self.tail))
        return np.concatenate([head, *spans, tail])


class _Joined(Source):
    """Arrays end to end, of which only the steps that are taken are ever copied."""

    in_memory = True

    def __init__(self, *arrays: np.ndarray) -> None:
        self._arrays = arrays
        self.shape = (sum(map(len, arrays)),)

    def take(self, steps: Steps) -> np.ndarray:
        at = step_numbers(steps, len(self))
        taken = []
        for array in self._arrays:
            taken.append(cast_exactly(array[at[(at >= 0) & (at < len(array))]], INT64))
            at = at - len(array)
        return np.concatenate(taken)
