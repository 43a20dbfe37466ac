"""What a policy is, how one is added, and the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from varlen._util.draws import mix
from varlen.errors import SampleError
from varlen.recipe.registry import POLICIES, Policy, register
from varlen.recipe.schema import Length


@dataclass(slots=True)
class Cut:
    """What a policy is asked: which `keep` of `length` steps stay?

    Special tokens, kept ends and protected steps are already set aside, so the steps are numbered
    from 0 to `length - 1` among those that may go.

    Attributes:
        anchor: the recipe's `length.anchor`.
        train: false in evaluation, where a policy should not draw.
    """

    length: int
    keep: int
    anchor: str = "center"
    train: bool = True
    _key: Callable[[], int] = int
    _energy: Callable[[], np.ndarray] | None = None
    _drawn: int = 0

    def draw(self, count: int) -> int:
        """A uniform whole number from 0 to `count - 1`, seeded by the recipe, the epoch and the sample."""
        self._drawn += 1
        return mix(self._key(), self._drawn) % int(count)

    def energy(self) -> np.ndarray | None:
        """Each step's loudness, where the field has `anchor: energy` and a batch is being made."""
        return self._energy() if self._energy else None


Choice = slice | Sequence[int] | np.ndarray | None
_Choose = TypeVar("_Choose", bound=Callable[[Cut], Choice])


def register_policy(name: str, *, random: bool = False) -> Callable[[_Choose], _Choose]:
    """Add a policy that recipes may name as `length.policy`.

    The decorated function gets a `Cut` for each sample that is too long. It returns at most `cut.keep`
    steps, as a slice or as rising indices, or None to reject the sample. Set `random=True` if it
    calls `cut.draw`; how many steps it keeps, and whether it rejects, must not depend on a draw.

    >>> import varlen
    >>> @varlen.register_policy("second_half")
    ... def second_half(cut):
    ...     return slice(cut.length // 2, cut.length // 2 + cut.keep)
    >>> field = {"kind": "text", "length": {"source": "noise", "policy": "second_half", "max": 2}}
    >>> varlen.build_collator({"fields": {"x": field}})([[1, 2, 3, 4, 5, 6]])["x"].tolist()
    [[4, 5]]
    """
    return declare_policy(name, random=random, anchored=True, may_reject=True)


def declare_policy(
    name: str, *, random: bool = False, anchored: bool = False, may_reject: bool = False
) -> Callable[[_Choose], _Choose]:
    """`register_policy` for a built-in policy, which states all its traits."""

    def add(choose: _Choose) -> _Choose:
        register(POLICIES, name, Policy(name, choose, random, anchored, may_reject), choose)
        return choose

    return add


def policy_for(length: Length, train: bool) -> Policy:
    """The policy that a field's `length` asks for. Evaluation drops no sample unless `policy: reject` is written."""
    if not train and length.policy is None and length.chosen == "reject":
        return Policy("reject", _refuse_in_evaluation)
    return POLICIES[length.chosen]


def _refuse_in_evaluation(cut: Cut) -> Choice:
    raise SampleError(
        "with train=False, dropping it would change the evaluation's score. Raise length.max, or set "
        "length.policy: crop to truncate it. To drop such samples anyway, set length.policy: reject",
        "too_long",
    )


@declare_policy("pad")
def pad(cut: Cut) -> Choice:
    """The length belongs to the task, so nothing may be cut."""
    raise SampleError(
        "nothing is cut under length.source: task, the default. Raise length.max. To truncate such samples, set "
        "length.source: noise; to drop them, set length.source: outlier",
        "too_long",
    )


@declare_policy("reject", may_reject=True)
def reject(cut: Cut) -> Choice:
    return None


@declare_policy("crop", anchored=True)
def crop(cut: Cut) -> Choice:
    """One stretch, at the anchor."""
    spare = cut.length - cut.keep
    energy = cut.energy()
    start = {"head": 0, "tail": spare}.get(cut.anchor, spare // 2)
    if energy is not None:
        start = _loudest(energy, cut.keep)
    return slice(start, start + cut.keep)


def _loudest(energy: np.ndarray, keep: int) -> int:
    """The start of the loudest stretch; the middle one among equals, so that a word in silence is centred."""
    running = np.concatenate([[0.0], np.cumsum(np.nan_to_num(energy, posinf=0.0), dtype=np.float64)])
    sums = running[keep:] - running[:-keep]
    best = np.flatnonzero(sums == sums.max())
    return int(best[(len(best) - 1) // 2])


@declare_policy("window", random=True)
def window(cut: Cut) -> Choice:
    """One stretch, drawn afresh in each epoch; the central one in evaluation."""
    spare = cut.length - cut.keep
    start = cut.draw(spare + 1) if cut.train else spare // 2
    return slice(start, start + cut.keep)


@declare_policy("subsample")
def subsample(cut: Cut) -> Choice:
    """Evenly spaced steps, the first and the last among them."""
    return np.rint(np.linspace(0, cut.length - 1, cut.keep)).astype(np.int64)


@declare_policy("sample", random=True)
def sample(cut: Cut) -> Choice:
    """A random step from each equal stretch."""
    if not cut.train:
        return subsample(cut)
    edges = np.arange(cut.keep + 1) * cut.length // cut.keep
    draws = mix(np.uint64(cut._key()), np.arange(1, cut.keep + 1, dtype=np.uint64))  # those of `cut.draw`, at once
    return edges[:-1] + (draws % np.diff(edges).astype(np.uint64)).astype(np.int64)


register(POLICIES, "split", Policy("split", None), Policy)
