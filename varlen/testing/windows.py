"""Finding the random windows of a batch that does not remember its draws, such as another `collate_fn`'s.

The candidates are found by looking for a row in its input. Each is then tried by making the collator choose it.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from varlen._util.draws import RowKeys
from varlen.batch import Batch
from varlen.collate.groups import FieldGroup
from varlen.kinds.classes import IGNORED_ID
from varlen.layout.marks import step_numbers
from varlen.layout.truncation import Truncation
from varlen.recipe.schema import Field
from varlen.testing.comparing import as_tensor, differences, field_of
from varlen.testing.trial import Input, Trial, read_input, with_steps

_PROBES = 24  # random values of a row that are compared with every window at once, and as many unusual ones
_MOST_TRIED = 200  # windows that fit all the probes equally well


class Window(NamedTuple):
    """What is drawn for one value: the steps kept of each stretch that its policy gets, and the corner of its plane."""

    picks: dict[bytes, np.ndarray]
    corner: tuple[int, ...]


class Evidence(NamedTuple):
    """A row of the batch beside its input. The row starts at kept step number `first`."""

    field: Field
    row: Tensor
    source: Input
    probes: list[tuple[int, ...]]
    first: int = 0

    def refutes(self, steps: np.ndarray, places: np.ndarray, corners: np.ndarray, inner: Sequence[int]) -> np.ndarray:
        """Whether each of `steps` cannot be the kept step at its place, judged by the number at `inner` in a step."""
        places, (values, at_step), index = places - self.first, self.source, [*inner]
        if len(corners) and values.ndim > 2:
            index[-2:] = corners + np.array(inner[-2:])[:, None]
        found = self.row[(places.clip(0, len(self.row) - 1), *inner)]
        expected = as_tensor(values[(at_step[steps], *index)], found.dtype)
        is_known = (places >= 0) & (places < len(self.row)) & (at_step[steps] >= 0) & (found != IGNORED_ID).numpy()
        return is_known & differences(self.field, self.field.name, found, expected).numpy()


def with_windows_of(batch: Batch, trial: Trial, group: FieldGroup, unknown: Container[object]) -> Trial:
    """The trial whose windows in this group are those of `batch`, if there are such. `unknown` outputs may differ."""
    # Both are by each value's random key.
    chosen: dict[int, Window] = defaultdict(lambda: Window({}, ()))
    drawn: dict[int, dict[bytes, np.ndarray]] = defaultdict(dict)

    def pick(policy: Callable[..., Any], free: Any, keep: int, key: Callable[[], int], loudness: Any) -> Any:
        stretch, own = np.asarray(free, np.int64).tobytes(), policy(free, keep, key, loudness)
        drawn[key()][stretch] = np.asarray(own, np.int64)
        return chosen[key()].picks.get(stretch, own)

    def draw(columns: object, truncation: Truncation, keys: RowKeys) -> Truncation:
        corners = (chosen[keys.one(at)].corner for at in range(len(truncation.lengths)))
        truncation.corners = {at: corner for at, corner in enumerate(corners) if corner}
        return truncation

    if group.truncator and group.truncator.draws:
        group.truncator.picker.pick = partial(pick, group.truncator.picker.pick)  # type: ignore[method-assign]
    group.draw = group.draw and draw
    trial = trial.again()
    keys = trial.work.keys(group.name, trial.rows(group))
    outputs = [key for key in trial.keys_with_steps(group) if key not in unknown]
    left = {at: _candidates(batch, trial, group, at, drawn[keys.one(at)]) for at in range(len(trial.positions(group)))}
    while windows := {at: window for at, own in left.items() if (window := next(own, None))}:
        chosen.update((keys.one(at), window) for at, window in windows.items())
        trial = trial.again()
        both = [(field_of(trial, key), key, batch.unpad(key), trial.batch.unpad(key)) for key in outputs]
        left = {
            at: left[at]
            for at in windows
            if any(differences(field, key, found[at], expected[at]).any() for field, key, found, expected in both)
        }
    return trial


def _candidates(
    batch: Batch, trial: Trial, group: FieldGroup, at: int, drawn: dict[bytes, np.ndarray]
) -> Iterator[Window]:
    layout, evidence = trial.contents.fields[group.name], list(_evidence(batch, trial, group, at))
    if not evidence or not (drawn or group.draw):
        return
    steps, options = step_numbers(layout.cuts.get(at), layout.lengths[at]), list[list[Any]]()
    whole, cropped = evidence[0].source.values.shape[-2:], evidence[0].row.shape[-2:]
    spare = [side - kept + 1 for side, kept in zip(whole, cropped)] if group.draw else []
    for stretch, kept in (drawn or {steps.tobytes(): steps}).items():
        free, others, keep = np.frombuffer(stretch, np.int64), np.setdiff1d(steps, kept), len(kept)
        if not keep:
            options.append([(kept, ())])
        elif drawn and group.leader.field.length.chosen != "window":
            options.append(_scattered(free, [_stretches(free, 1, others, evidence, spare, nth) for nth in range(keep)]))
        else:
            found = _stretches(free, keep, others, evidence, spare)[:_MOST_TRIED]
            options.append([(free[start : start + keep], tuple(corner)) for start, *corner in found])
    for each in itertools.islice(itertools.product(*options), _MOST_TRIED):
        yield Window(dict(zip(drawn, (kept for kept, _ in each))), each[0][1])


def _evidence(batch: Batch, trial: Trial, group: FieldGroup, at: int) -> Iterator[Evidence]:
    rows = trial.rows(group)
    for number, field in enumerate(member.field for member in group.members):
        if field.name not in trial.contents.axes or field.follows_by_rate or field.follow_only:
            continue
        row, boxes = with_steps(batch, field.name)[at], trial.contents.fields[field.name].boxes
        if rows.columns[number].lengths[at] and row.numel() and (source := read_input(group, rows, number, at)):
            if boxes and not group.draw:
                source = source._replace(values=source.values[boxes[at].source])
            yield Evidence(field, row, source, _probes(row))
            if group.truncator and group.truncator.shift and (key := field.output_key("targets")):  # the last step
                yield Evidence(field, batch.unpad(key)[at], source, [(len(row) - 1,)], 1)


def _probes(row: Tensor) -> list[tuple[int, ...]]:
    """Some indices into a row. Its most unusual values tell the most in silence, or in an empty mask."""
    numbers = row.double().nan_to_num(0, 0, 0).flatten()
    unusual = (numbers - numbers.median()).abs().argsort(descending=True)[:_PROBES].tolist()
    at_random = np.random.default_rng(0).integers(0, len(numbers), _PROBES)
    return list(zip(*np.unravel_index([*unusual, *at_random], row.shape)))


def _stretches(
    free: np.ndarray, keep: int, others: np.ndarray, evidence: list[Evidence], spare: Sequence[int], after: int = 0
) -> list[list[int]]:
    """The runs of `keep` free steps that differ least from the rows, each as its start and a corner below `spare`.

    The `others` are kept in any case. The run comes `after` so many free steps that are kept too.
    """
    found = np.indices((len(free) - keep + 1, *spare), np.int32).reshape(1 + len(spare), -1)
    for own in evidence:  # the leader is heard first, so that a follower gets the blame
        misses, before = np.zeros(found.shape[1], np.int8), others.searchsorted(free[0]) - own.first
        for nth, *inner in dict.fromkeys((min(max(at - before, 0), keep - 1), *inner) for at, *inner in own.probes):
            steps = free[found[0] + nth]
            misses += own.refutes(steps, after + nth + others.searchsorted(steps), found[1:], inner)
            is_near = misses <= misses.min() + 1  # one wrong value does not hide the window
            found, misses = found[:, is_near], misses[is_near]
        found = found[:, misses == misses.min()]
    return found.T.tolist()


def _scattered(free: np.ndarray, fitting: list[list[list[int]]]) -> list[tuple[np.ndarray, tuple[int, ...]]]:
    """Ways to choose rising steps with one corner, given the `_stretches` of one step that fit at each place."""
    [(corner, _)] = Counter(each for own in fitting for each in {tuple(at[1:]) for at in own}).most_common(1)
    ways = [[-1]]
    for own in fitting:
        longer = ([*way, at] for at, *its in own if tuple(its) == corner for way in ways if way[-1] < at)
        ways = list(itertools.islice(longer, _MOST_TRIED))
    return [(free[way[1:]], corner) for way in ways]
