"""Check a leading field, its followers and its targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.recipe.schema import Field
from varlen.testing.asserter import BatchAsserter
from varlen.testing.augmenting import Draw, allows, recorded_draws, replayed
from varlen.testing.clips import extracted
from varlen.testing.contract import IGNORED, Contract
from varlen.testing.cutting import AllowedCut, own_places, shifts
from varlen.testing.expected import ExpectedRow, ExpectedSample
from varlen.testing.explaining import explanations
from varlen.testing.grid import Grid, lay_out
from varlen.testing.numbers import filled, flaw, is_float, same
from varlen.testing.rates import grid_under, steps_under
from varlen.testing.sizes import Shape, in_plane, plane_boxes, step_sizes
from varlen.testing.tokens import Reading


class GroupChecker:
    """A leader and its followers in one batch. Samples go by their number among those that are kept."""

    def __init__(
        self,
        contract: Contract,
        leader: Field,
        expectations: list[ExpectedSample],
        asserter: BatchAsserter,
        grid: Grid | None = None,
    ) -> None:
        self.contract, self.leader, self.expectations, self.asserter = contract, leader, expectations, asserter
        self.fields = [leader, *(field for field in contract.followers(leader) if not field.follows_by_rate)]
        self.tracks = [expectation.tracks[leader.name] for expectation in expectations]
        self.grid = grid or lay_out(leader, [track.size for track in self.tracks], contract.recipe.batching.pack)
        self.masked = bool(leader.targets and leader.targets.objective == "masked")
        self.found: dict[str, np.ndarray] = {}
        for field in self.fields:
            self.found[field.name] = self._found(field)
        self.target_key = leader.output_key("targets")
        self.targets = None
        if self.target_key:
            self.targets = asserter.array(leader, self.target_key, "int64", leader.out_axis)
            asserter.need_shape(leader, self.target_key, self.targets, (self.grid.rows, self.grid.width))
        self._placed = self._extras_that_tell_places()
        self.corners: dict[int, Shape | None] = {}  # of each plane that has a window
        self._augmented: dict[tuple[str, int], np.ndarray] = {}  # by field and sample: its kept steps, padded
        self._extracted: dict[tuple[str, int], np.ndarray] = {}  # the same, with an extractor's own padding
        recorded = self._recorded_steps()
        for number, kept in enumerate(recorded or ()):
            self._extract(number, kept)
        if augmented := [field for field in self.fields if field.name in contract.augment]:
            draws = recorded_draws(asserter.batch, leader, augmented)
            self.kept = [self._replay(number, augmented, draw) for number, draw in enumerate(draws)]
        elif recorded is not None:
            self.kept = recorded
        else:
            self.kept = [self._explain_window(number) for number in range(len(expectations))]

    def at_other_rates(self) -> Iterator[GroupChecker]:
        """Each follower that has a rate of its own, as a group by itself."""
        for field in self.contract.followers(self.leader):
            if field.follows_by_rate:
                expectations = []
                for expectation, kept, track in zip(self.expectations, self.kept, self.tracks):
                    size = math.ceil(len(track.reading.steps) * field.ratio)
                    own = ExpectedRow(
                        field, Reading(np.zeros(size)), AllowedCut(steps_under(field, kept), []), frozenset()
                    )
                    expectations.append(replace(expectation, tracks={field.name: own}))
                yield GroupChecker(self.contract, field, expectations, self.asserter, grid_under(field, self.grid))

    def _extras_that_tell_places(self) -> dict[str, np.ndarray]:
        """By extra, the outputs that can tell apart two cuts with the same ids."""
        found = {}
        for key, extra in self.leader.extras.items():
            if extra in ("learned", "offsets", "word_ids"):
                found[extra] = self.asserter.array(self.leader, key, "bool" if extra == "learned" else "int64")
                step = (2,) if extra == "offsets" else ()
                self.asserter.need_shape(self.leader, key, found[extra], (self.grid.rows, self.grid.width, *step))
        return found

    def _recorded_steps(self) -> list[np.ndarray] | None:
        """The kept steps as the batch records them, where a search through the values could not tell them."""
        extracts = any(getattr(field.options, "extractor", None) for field in self.fields)
        if not (extracts or self._placed) and len(self.fields) > len(self.contract.followers(self.leader)):
            return None
        if not any(track.plan.choices for track in self.tracks):
            return [track.plan.sure for track in self.tracks] if extracts else None
        if not isinstance(batch := self.asserter.batch, Batch):
            if extracts:
                raise VarlenError("with a processor and a drawn cut, check_batch needs the collator's own Batch")
            return None
        recorded = [steps for _, steps in batch.steps(self.leader.name)]
        for number, (track, steps) in enumerate(zip(self.tracks, recorded)):
            if not allows(track.plan, steps):
                self.asserter.fail(
                    self.leader, self.leader.name, "its cut is not allowed", self.asserter.sample((number,))
                )
        return recorded

    def _extract(self, number: int, kept: np.ndarray) -> None:
        for field in self.fields:
            waveform = self.expectations[number].waveforms.get(field.name)
            if waveform is not None and field.options.extractor:
                self._extracted[field.name, number] = extracted(field, waveform, kept)

    def place(self, index: tuple[int, ...]) -> str:
        """Names the sample in the cell `[row, step, ...]`."""
        owner = self.grid.owners()[index[:2]]
        if owner >= 0:
            return self.asserter.sample((owner,))
        return f"the padding in {self.row(index)}"

    def row(self, index: tuple[int, ...]) -> str:
        numbers = [number for number, slot in enumerate(self.grid.slots) if slot[0] == index[0]]
        return "the row of " + " and ".join(self.asserter.sample((number,)) for number in numbers)

    def check(self) -> None:
        """Compare the data and the targets."""
        for field in self.fields:
            found = self.found[field.name]
            expected = filled(found.shape, self.contract.pad_value(field), field)
            for number, (track, kept) in enumerate(zip(self.tracks, self.kept)):
                if field.fixed_width and (field.name, number) in self._extracted:
                    expected[number] = self._extracted[field.name, number]
                expected[self.grid.cells(number)] = self._values(field, number, kept[: track.size])
                self._refuse_flaws(field, number)
            if self.masked and field is self.leader:
                self._check_masking(found, expected)
            for row, start, size in self.grid.slots if field.pad.mode == "repeat" else ():
                if size:
                    expected[row] = expected[row, start + (np.arange(self.grid.width) - start) % size]
            why = ""
            if field.follows:
                why = f". A follower takes the steps of {field.follows!r}"
            elif any(track.plan.choices for track in self.tracks):
                why = ". No cut that the policy allows explains the field and its followers together"
            self.asserter.compare(field, field.name, found, expected, self.place, why)
        if self.targets is not None and not self.masked:
            expected = np.full(self.targets.shape, IGNORED)
            for number, (track, kept) in enumerate(zip(self.tracks, self.kept)):
                expected[self.grid.cells(number)] = track.causal_targets(kept)
            self.asserter.compare(self.leader, str(self.target_key), self.targets, expected, self.place)

    def real_pixels(self, field: Field) -> np.ndarray:
        plane = self.found[field.name].shape[-2:]
        mask = np.zeros((self.grid.rows, self.grid.width, *plane), bool)
        for number, expectation in enumerate(self.expectations):
            if len(stack := expectation.values.get(field.name, ())):
                mask[self.grid.cells(number)][plane_boxes(field, stack.shape[-2:], plane)[1]] = True
        return mask

    def _found(self, field: Field) -> np.ndarray:
        found = self.asserter.array(field, field.name, field.dtype, field.out_axis)
        step = step_sizes(field, [each.values.get(field.name) for each in self.expectations], found.shape[2:])
        if field is not self.leader and field.traits.spatial_axes and self.leader.traits.spatial_axes:
            step = (*step[:-2], *self.found[self.leader.name].shape[-2:])
        self.asserter.need_shape(field, field.name, found, (self.grid.rows, self.grid.width, *step))
        return found

    def _sources(self, field: Field, number: int, steps: np.ndarray) -> np.ndarray:
        """Which of the field's values stands at each of `steps`; -1 for none."""
        reading = self.tracks[number].reading
        sources = np.full(len(reading.steps) + reading.specials, -1)
        if field.follows and reading.words is not None:
            first = np.diff(reading.words, prepend=-1) != 0
            sources[own_places(reading)] = np.where(first, reading.words, -1)
        else:
            sources[own_places(reading)] = np.arange(len(reading.steps))
        return sources[steps]

    def _values(self, field: Field, number: int, steps: np.ndarray) -> np.ndarray:
        """What the field holds at `steps` of a sample, in the batch's sizes."""
        track, own = self.tracks[number], self.expectations[number].values.get(field.name)
        if (field.name, number) in self._augmented:
            return self._augmented[field.name, number][: len(steps)]
        if (field.name, number) in self._extracted:
            return self._extracted[field.name, number][: len(steps)]
        if field is self.leader and track.reading.specials:
            return track.ids()[steps]
        values = filled((len(steps), *self.found[field.name].shape[2:]), self.contract.pad_value(field), field)
        if own is not None:
            sources = self._sources(field, number, steps)
            values[sources >= 0] = in_plane(
                field, own[sources[sources >= 0]], values[sources >= 0], self.corners.get(number)
            )
        return values

    def _refuse_flaws(self, field: Field, number: int) -> None:
        own = self.expectations[number].values.get(field.name)
        if self.expectations[number].doubtful and own is not None and len(own):
            sources = self._sources(field, number, self.kept[number][: self.tracks[number].size])
            taken = own[sources[sources >= 0]]
            if field.crop_or_pad:
                taken = taken[plane_boxes(field, own.shape[-2:], field.crop_or_pad, self.corners.get(number))[0]]
            if why := flaw(field, taken):
                self.asserter.fail(field, field.name, f"it is kept, but {why}", self.asserter.sample((number,)))

    def _replay(self, number: int, fields: list[Field], draw: Draw) -> np.ndarray:
        """Work out a sample's augmented `fields` from the draw that the batch records. Gives the kept steps."""
        track, values = self.tracks[number], self.expectations[number].values
        corners = self._corners(number)
        if not allows(track.plan, draw.steps) or (corners != [None] and draw.corner not in corners):
            self.asserter.fail(self.leader, self.leader.name, "its cut is not allowed", self.asserter.sample((number,)))
        self.corners[number] = draw.corner if corners != [None] else None
        for field in fields:
            own = values.get(field.name)
            if own is None or not len(draw.steps) or not (len(own) or field is self.leader):
                continue
            padded = np.array(self._values(field, number, draw.steps), np.float64 if is_float(field.dtype) else None)
            real = plane_boxes(field, own.shape[-2:], padded.shape[-2:])[1] if field.traits.spatial_axes else (...,)
            padded[real] = replayed(self.contract.augment[field.name], field, padded[real], draw.key)
            self._augmented[field.name, number] = padded
            if field is self.leader and field.traits.tokenized:
                ids = track.ids().copy()
                ids[draw.steps] = padded
                self.tracks[number] = replace(track, augmented=ids)
        return draw.steps

    def _corners(self, number: int) -> list[Shape | None]:
        """Where a sample's window of the plane may start; `[None]` if it has none."""
        stack = self.expectations[number].values.get(self.leader.name, ())
        if self.leader.plane.policy != "window" or not self.contract.train or not len(stack):
            return [None]
        margins = (max(have - want, 0) for have, want in zip(stack.shape[-2:], self.leader.crop_or_pad))
        return list(product(*(range(margin + 1) for margin in margins)))

    def _explain_window(self, number: int) -> np.ndarray:
        """`_explain`, for a corner of the plane that explains the batch too, if there is one."""
        corners = self._corners(number)
        if len(corners) > 1:  # a first look, at one pixel of the first slice, leaves few
            stack, found = self.expectations[number].values[self.leader.name], self.found[self.leader.name]
            target = plane_boxes(self.leader, stack.shape[-2:], found.shape[-2:])[1]
            pixel = found[self.grid.cells(number)][target].flat[0]
            planes = stack.reshape(len(stack), -1, *stack.shape[-2:])[:, 0]
            likely = np.asarray(same(np.full(planes.shape, pixel), planes, self.leader).any(axis=0))
            corners = [corner for corner in corners if likely[corner]] or corners[:1]
        for corner in corners:
            self.corners[number] = corner
            kept = self._explain(number)
            if len(corners) == 1 or self._agrees(number, np.arange(len(kept)), kept).all():
                break
        return kept

    def _explain(self, number: int) -> np.ndarray:
        """The kept steps that explain the most of what the batch holds for a sample."""
        track = self.tracks[number]
        if not track.plan.choices:
            return track.plan.sure
        closest, fewest = track.plan.sure, np.inf
        for kept in explanations(track.plan, lambda places, steps: self._agrees(number, places, steps)):
            misses = (~self._agrees(number, np.arange(len(kept)), kept)).sum()
            if self.targets is not None and not self.masked:
                misses += (self.targets[self.grid.cells(number)] != track.causal_targets(kept)).sum()
            if "learned" in self._placed and not self.masked:
                misses += (self._placed["learned"][self.grid.cells(number)] != track.loss_mask(kept)).sum()
            if misses == 0:
                return kept
            if misses < fewest:
                closest, fewest = kept, misses
        return closest

    def _agrees(self, number: int, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        track, cells = self.tracks[number], self.grid.cells(number)
        agrees = np.ones(len(steps), bool)
        shown = places < track.size  # a shift leaves the last step to the targets
        for field in self.fields[self.masked :]:
            found = self.found[field.name][cells][places[shown]]
            equal = same(found, self._values(field, number, steps[shown]), field)
            agrees[shown] &= equal.all(axis=tuple(range(1, equal.ndim)))
        for extra in self._placed.keys() - {"learned"}:
            equal = self._placed[extra][cells][places[shown]] == track.by_token(extra)[steps[shown]]
            agrees[shown] &= equal.all(axis=tuple(range(1, equal.ndim)))
        if "learned" in self._placed and not self.masked and track.size:
            found, causal = self._placed["learned"][cells][places - shifts(self.leader)], bool(self.leader.targets)
            is_judged = np.isin(steps, own_places(track.reading)) & (places >= causal)
            agrees &= (found == track.learned(steps)[steps]) | ~is_judged
        if not (self.masked or self.targets is not None) or not track.size:
            return agrees
        ids, learned = track.ids()[steps], track.learned(steps)[steps]
        if self.targets is None:  # any token that may be masked may have been
            return agrees & (learned | (self.found[self.leader.name][cells][places] == ids))
        targets = self.targets[cells]
        if self.masked:
            untouched = (self.found[self.leader.name][cells][places] == ids) & (targets[places] == IGNORED)
            if (targets == IGNORED).all():
                return agrees & untouched & ~learned
            return agrees & (untouched | (learned & (targets[places] == ids)))
        taught = targets[places - shifts(self.leader)] == np.where(learned, track.labels()[steps], IGNORED)
        return agrees & (taught | (places == 0) | ~np.isin(steps, own_places(track.reading)))

    def _check_masking(self, found: np.ndarray, expected: np.ndarray) -> None:
        """Check masked-token targets, and let `expected` take whatever stands where a token was chosen."""
        eligible = np.zeros(found.shape, bool)
        for number, (track, kept) in enumerate(zip(self.tracks, self.kept)):
            eligible[self.grid.cells(number)] = track.learned(kept)[kept]
        chosen = eligible
        if self.targets is not None:
            key, chosen = str(self.target_key), eligible & (self.targets != IGNORED)
            why = ". A target is the token that was masked, and never a special token or padding"
            targets = np.where(chosen, expected, IGNORED)
            self.asserter.compare(self.leader, key, self.targets, targets, self.place, why)
            for number in range(len(self.tracks)):
                if eligible[self.grid.cells(number)].any() and not chosen[self.grid.cells(number)].any():
                    self.asserter.fail(self.leader, key, "no token is masked", self.asserter.sample((number,)))
        tokenizer = self.contract.tokenizers[self.leader.name]
        size = self.leader.vocab_size or (tokenizer and tokenizer.size) or np.inf
        mask_id = self.leader.targets and self.leader.targets.mask_id
        token = ((found >= 0) & (found < size)) | (found == mask_id)
        expected[chosen & token] = found[chosen & token]
