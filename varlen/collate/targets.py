"""Language-model targets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from varlen._util.draws import RowKeys, mix
from varlen.collate.derive import FieldResult
from varlen.collate.fill import ArrayWriter
from varlen.collate.gather import kept_values, shifted
from varlen.errors import RecipeError
from varlen.kinds.classes import IGNORED_ID
from varlen.kinds.tokens import Tokens
from varlen.layout.columns import Column
from varlen.layout.marks import of_text
from varlen.recipe.rules import fits
from varlen.recipe.text import Targets

INT64 = np.dtype(np.int64)


def given_labels(column: Column) -> Column | None:
    """The labels that came with the data, and the ids of a sample that has none. None if no sample has any."""
    given = [of_text(marks).labels for marks in column.marks] if column.marks else None
    if not given or all(labels is None for labels in given):
        return None
    return Column([ids if labels is None else labels for ids, labels in zip(column.values, given)], column.lengths)


class CausalTargets:
    """Next-token targets. No sample's first token is one, so nothing is predicted across samples."""

    def __init__(self, kind: Tokens, options: Targets, train: bool) -> None:
        self._shift = options.shift
        self.writer = ArrayWriter(kind, targets=True)

    def add_to(self, result: FieldResult, values: Sequence[object], keys: RowKeys) -> None:
        """`values` are the kept steps before any shift."""
        place, learned, source = result.place, result.truncation.learned, result.grid
        if labels := given_labels(result.column):
            values = kept_values(labels, result.truncation.cuts)
        if labels or self._shift:
            source = self.writer.write(shifted(values, 1) if self._shift else values, place)
        if not learned and self._shift:
            targets = source
        elif not learned and place.is_full:
            targets = result.allocator.new(source.shape, INT64)
            targets[...] = source
        else:
            chosen, targets = place.mask, result.allocator.new(source.shape, INT64, IGNORED_ID)
            if learned:
                chosen[place.mask] = np.concatenate([each[1:] for each in learned] if self._shift else learned)
            np.copyto(targets, source, "unsafe", chosen)
        count = sum(place.filled)
        if not self._shift:
            place.set_firsts(targets, IGNORED_ID)
            count -= len(place.sizes) - place.sizes.count(0)
        result.targets = targets
        result.target_count = int(np.count_nonzero(targets != IGNORED_ID)) if learned or labels else count


class MaskedTargets:
    """BERT's masking: of the chosen tokens, 80% become the mask token, 10% another token, and 10% stay.

    Every draw is a hash of the sample's key and the token's position, so padding and batch-mates change
    nothing. In evaluation the key is a hash of the sample's own ids.
    """

    def __init__(self, kind: Tokens, options: Targets, train: bool) -> None:
        field, tokenizer = kind.field, kind.tokenizer
        where = f"fields.{field.name}"
        mask_id = getattr(tokenizer, "mask", None) if options.mask_id is None else options.mask_id
        size = kind.options.vocab_size or getattr(tokenizer, "size", None)
        if mask_id is None:
            raise RecipeError(f"{where}.targets.mask_id: is missing, and no tokenizer has a mask token. Give it")
        if not size:
            raise RecipeError(f"{where}.vocab_size: is missing, and masking needs it or a tokenizer. Give one")
        if not fits(max(size - 1, mask_id), str(field.dtype)):
            raise RecipeError(f"{where}.dtype: {field.dtype} cannot hold every id that masking may write")
        special = {*getattr(tokenizer, "special", ()), mask_id, kind.pad, kind.options.bos, kind.options.eos}
        self._ordinary = np.setdiff1d(np.arange(size), [each for each in special if type(each) is int])
        self._mask_id = mask_id
        self._rate = options.rate
        self._train = train

    def add_to(self, result: FieldResult, values: Sequence[object], keys: RowKeys) -> None:
        """Also masks the field's ids, in place."""
        ids, place = result.grid, result.place
        result.targets = targets = result.allocator.new(ids.shape, INT64, IGNORED_ID)
        if not result.truncation.learned or not (learned := np.concatenate(result.truncation.learned)).any():
            return
        flat = ids[place.mask].astype(INT64, copy=False)
        positions, offsets = place.positions().astype(np.uint64), place.offsets()
        if self._train:
            sample_keys = keys.all()
        else:
            running = np.cumsum(np.append(np.uint64(0), mix(mix(flat.astype(np.uint64), 0), positions)))
            sample_keys = mix(np.uint64(keys.fixed()), np.diff(running[offsets]))
        bits = mix(place.per_step(sample_keys), positions)
        chance = np.where(learned, (bits >> 11) * 2.0**-53, np.inf)
        # A sample in which nothing was drawn gets the token that came closest.
        real = np.flatnonzero(place.sizes)
        closest = np.repeat(np.minimum.reduceat(chance, offsets[real]), np.diff(offsets)[real])
        chosen = np.flatnonzero(learned & ((chance < self._rate) | (chance == closest)))

        answers = np.full(len(flat), IGNORED_ID)
        answers[chosen] = flat[chosen]
        fate = mix(bits[chosen], 1) % 10
        flat[chosen[fate < 8]] = self._mask_id
        if len(self._ordinary):
            swapped = chosen[fate == 8]
            flat[swapped] = self._ordinary[mix(bits[swapped], 2) % len(self._ordinary)]
        ids[place.mask] = flat
        targets[place.mask] = answers
        result.target_count = len(chosen)
