"""Which steps of a sample may be in the batch. Steps are numbered with their special tokens."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from varlen.errors import Rejection, SampleError
from varlen.recipe.registry import POLICIES
from varlen.recipe.schema import Field
from varlen.testing.tokens import Reading

_TIE = 1e-4  # stretches whose energies differ by less than this share are equally loud


class Choice(NamedTuple):
    """The batch holds `keep` of the steps `free`: a run from one of `starts` or, without starts, any."""

    free: np.ndarray
    keep: int
    starts: np.ndarray | None


class AllowedCut(NamedTuple):
    """The steps that are surely kept, and those among which a draw or a tie decides."""

    sure: np.ndarray
    choices: list[Choice]
    cut: bool = False

    @property
    def total(self) -> int:
        return len(self.sure) + sum(choice.keep for choice in self.choices)

    def taking(self, starts: Iterable[int]) -> np.ndarray:
        """The kept steps, if each choice begins at its entry of `starts`."""
        runs = [free[start : start + keep] for (free, keep, _), start in zip(self.choices, starts)]
        return np.sort(np.concatenate([self.sure, *runs]))


def own_places(reading: Reading) -> np.ndarray:
    """Where the sample's own steps stand among its special tokens."""
    places = np.arange(len(reading.steps)) + len(reading.frame.head)
    if reading.separator_at is not None:
        places[reading.separator_at :] += len(reading.frame.separator)
    return places


def shifts(field: Field) -> bool:
    return bool(field.targets and field.targets.shift)


def plan(field: Field, reading: Reading, protected: np.ndarray, train: bool) -> AllowedCut:
    """Apply the field's `length`. Raises `Rejection` where the recipe drops the sample."""
    length, count = field.length, len(reading.steps)
    everything = np.arange(count + reading.specials)
    if count < length.min:
        raise Rejection(f"its {count} steps are fewer than length.min")
    if length.max is None or length.splits or len(everything) <= length.max + shifts(field):
        return AllowedCut(everything, [])
    if not length.cuts:
        dropped = length.chosen == "reject" and (train or length.policy == "reject")
        raise (Rejection if dropped else SampleError)(f"its {len(everything)} steps are over length.max")

    places = own_places(reading)
    specials = np.setdiff1d(everything[:-1] if field.eos == "if_complete" else everything, places)
    room = length.max + shifts(field) - len(specials)
    steps = np.arange(count)
    pinned = protected | (steps < length.keep_first) | (steps >= count - max(length.keep_last, reading.closing))
    if pinned.sum() > room:
        raise Rejection(f"{pinned.sum()} of its steps must survive, and {room} fit")
    cut_first = [step for step in reading.cut_first if not pinned[step]]
    lost = cut_first[: count - room]
    if lost and reading.exchanges:  # the cut goes on to the end of the exchange
        end = next((start for start in reading.exchanges if start > lost[-1]), count)
        lost = [step for step in cut_first if step < end]
    free = np.setdiff1d(steps[~pinned], lost)
    texts = [(free, room - int(pinned.sum()))]
    if reading.separator_at is not None:
        first, second = np.split(free, [reading.separator_at])
        texts = list(zip((first, second), _longest_first(len(first), len(second), room)))

    sure, choices = [specials, places[pinned]], []
    for among, keep in texts:
        picked = pick(field, reading, among, keep, train)
        if isinstance(picked, Choice):
            choices.append(picked._replace(free=places[among]))
        else:
            sure.append(places[picked])
    kept = np.sort(np.concatenate(sure))
    for own, _ in reading.pictures:
        if not np.isin(places[own], kept).all():
            kept = np.setdiff1d(kept, places[own])
    return AllowedCut(kept, choices, cut=True)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Take a step from the longer text until both fit; between equals, from the one that began shorter."""
    first_began_longer = first > second
    while first + second > room:
        if first > second or (first == second and not first_began_longer):
            first -= 1
        else:
            second -= 1
    return first, second


def pick(field: Field, reading: Reading, free: np.ndarray, keep: int, train: bool) -> np.ndarray | Choice:
    policy, anchor, excess = field.length.chosen, field.length.anchor, len(free) - keep
    if excess <= 0 or keep == 0:
        return free[:keep]
    if policy == "subsample":
        return free[np.rint(np.linspace(0, len(free) - 1, keep)).astype(int)]
    if policy == "window" and train:
        return Choice(free, keep, np.arange(excess + 1))
    if policy not in ("crop", "window"):
        return _own_policy(policy, free, _Cut(len(free), keep, anchor, train))
    if anchor == "energy":
        return Choice(free, keep, _loudest(reading, free, keep))
    start = {"head": 0, "center": excess // 2, "tail": excess}[anchor]
    return free[start : start + keep]


def _loudest(reading: Reading, free: np.ndarray, keep: int) -> np.ndarray:
    """The starts of the loudest runs; all starts, where NaN or a transform leaves that undefined."""
    loudest = np.zeros(len(free) - keep + 1, bool)
    for energy in reading.energies or ():
        if len(energy) != len(reading.steps) or not np.isfinite(energy).all():
            return np.arange(len(loudest))
        total = np.concatenate([[0], np.cumsum(energy[free])])
        sums = total[keep:] - total[:-keep]
        loudest |= sums >= sums.max() * (1 - _TIE)
    return np.flatnonzero(loudest)


@dataclass
class _Cut:
    """Stands in for `varlen.Cut`, and notes whether the policy draws."""

    length: int
    keep: int
    anchor: str
    train: bool
    drew: bool = False

    def draw(self, count: int) -> int:
        self.drew = True
        return 0

    def energy(self) -> None:
        return None


def _own_policy(name: str, free: np.ndarray, cut: _Cut) -> np.ndarray | Choice:
    chosen = POLICIES[name].choose(cut)  # type: ignore[attr-defined]
    if chosen is None:
        raise Rejection(f"the policy {name} rejects it")
    picked = free[chosen if isinstance(chosen, slice) else np.asarray(chosen, int)]
    return Choice(free, len(picked), None) if cut.drew else picked
