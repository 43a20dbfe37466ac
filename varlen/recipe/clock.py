"""Time in a recipe: lengths written in seconds, and how a field's steps relate to them."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

SECONDS_PATTERN = r"^(\d{1,9}(\.\d+)?) ?s$"


class Seconds(int):
    """A length written as `30s`. It is 0 as a number, and loading replaces it with a count of steps."""

    seconds: float

    def __new__(cls, seconds: float) -> Seconds:
        length = super().__new__(cls)
        length.seconds = seconds
        return length


class Clock(NamedTuple):
    """Steps that lie `hop` samples apart, at `rate` samples a second. `n` samples give `(n + extra) // hop` steps."""

    rate: int
    hop: int = 1
    extra: int = 0

    @property
    def per_second(self) -> Fraction:
        return Fraction(self.rate, self.hop)

    def count(self, samples: int) -> int:
        """How many steps a clip has. An empty one has none."""
        return max((samples + self.extra) // self.hop, 0) if samples else 0

    def steps_in(self, seconds: float) -> int:
        """How many steps a clip of exactly this duration has."""
        return self.count(round(seconds * self.rate))


PENDING = Clock(0)
"""The clock of a field whose processor is not loaded yet. Its limits are open until a collator is built."""
