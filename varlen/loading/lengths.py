"""What `measure` finds, and the same from a bare array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from varlen._util.pickles import open_earlier_pickles
from varlen.collate.measuring import Measured, measure_lengths
from varlen.collate.pipeline import Pipeline
from varlen.errors import REASONS, VarlenError, brief, nearest
from varlen.loading import digests
from varlen.loading.cache.token_files import TokenFile
from varlen.loading.cache.tokens import TokenStore
from varlen.loading.migrations.recipes import earlier_digests
from varlen.recipe.registry import POLICIES
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

LONGEST = 2**31 - 1

# The names of arrays, or how they start, as caches store them. See `Measured`.
_PIECES, _PIECE_LENGTHS, _ROWS, _LONGEST_ROW, EXTRA = "pieces", "piece_lengths", "rows.", "longest.", "extra."


class Groups(NamedTuple):
    """For `batching.mix`, each sample's data set, or its value of `field`, as an index into `names`."""

    names: tuple[str, ...]
    numbers: np.ndarray
    field: str | None = None


@dataclass(eq=False, repr=False)
class Lengths:
    """Each sample's lengths, and whether it will be rejected.

    `lengths[field]` is an int32 array: the real steps that each sample will have in a batch, after
    the policy and with special tokens, and added up over its pieces or alternatives. It is 0 for a
    rejected sample. `len()` counts the samples.

    Attributes:
        fields: the sequence fields that were measured.
    """

    fields: tuple[str, ...]
    _arrays: Mapping[str, np.ndarray]  # as a cache stores them. "lengths" has a row for each field
    _signature: Mapping[str, str] | None = None  # see `signature_of`
    _groups: Groups | None = None
    _tokens: TokenStore | None = None  # what measuring tokenized

    def __reduce__(self) -> tuple[object, ...]:
        """Plain data, so that a pickle depends on no class of varlen."""
        tokens, groups = self._tokens, self._groups and tuple(self._groups)
        files = tokens and ([(str(file.path), file.name, file.temporary) for file in tokens.files], tokens.fields)
        return from_plain_data, (self.fields, self._arrays, self._signature, groups, files)

    def __new__(cls, *arguments: object, **keywords: object) -> Lengths:
        if not (arguments or keywords):  # only pickles of earlier releases make one so
            open_earlier_pickles()
        return super().__new__(cls)

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, field: str) -> np.ndarray:
        if field not in self.fields:
            raise VarlenError(
                f"{brief(field)} was not measured; the fields are {list(self.fields)}.{nearest(field, self.fields)}"
            )
        return self._arrays["lengths"][self.fields.index(field)]

    def __repr__(self) -> str:
        return f"Lengths({len(self)} samples, fields={list(self.fields)}, rejected={self.reasons})"

    @property
    def rejected(self) -> np.ndarray:
        """True for each sample that the recipe rejects."""
        return self._codes > 0

    @property
    def reasons(self) -> dict[str, int]:
        """How many samples are rejected, for each reason."""
        return count_reasons(self._codes)

    @property
    def _codes(self) -> np.ndarray:
        return self._arrays["reasons"]

    @property
    def _details(self) -> dict[str, np.ndarray]:
        """What `split` and `each` add."""
        starts = _ROWS, _LONGEST_ROW, _PIECES, _PIECE_LENGTHS
        return {name: array for name, array in self._arrays.items() if name.startswith(starts)}

    def _measured(self) -> Measured:
        """The inverse of `lengths_of`, without the raw lengths."""
        rows, longest, extra = (
            {name.removeprefix(start): array for name, array in self._arrays.items() if name.startswith(start)}
            for start in (_ROWS, _LONGEST_ROW, EXTRA)
        )
        by_field, get = {name: self[name] for name in self.fields}, self._arrays.get
        return Measured(by_field, {}, self._codes, rows, longest, get(_PIECES), get(_PIECE_LENGTHS), extra)

    def _agrees_at(self, indices: Sequence[int], other: Lengths) -> bool:
        """Whether `other` holds what these lengths have at `indices`."""
        by_sample = {"lengths", "reasons", *self._details} - {_PIECE_LENGTHS}
        return (self.fields, self._details.keys()) == (other.fields, other._details.keys()) and all(
            np.array_equal(self._arrays[name].take(indices, axis=-1), other._arrays[name]) for name in by_sample
        )

    @staticmethod
    def _concatenate(parts: Sequence[Lengths]) -> Lengths:
        """The lengths of several data sets under one recipe, end to end."""
        first, *others = parts
        if not others:
            return first
        names = [name for name in first._arrays if all(name in part._arrays for part in others)]
        arrays = {name: np.concatenate([part._arrays[name] for part in parts], axis=-1) for name in names}
        stores = [part._tokens for part in parts if part._tokens]
        tokens = TokenStore([file for store in stores for file in store.files], stores[0].fields) if stores else None
        return Lengths(first.fields, arrays, _tokens=tokens)


def from_plain_data(fields: Any, arrays: Any, signature: Any, groups: Any, tokens: Any) -> Lengths:
    """Pickles name this function, so it keeps its name and its arguments."""
    store = tokens and TokenStore([TokenFile(*file) for file in tokens[0]], tokens[1])
    return Lengths(fields, arrays, signature, groups and Groups(*groups), store)


def count_reasons(given: np.ndarray | bytes) -> dict[str, int]:
    codes = np.frombuffer(given, np.uint8) if isinstance(given, bytes) else given
    counts = np.bincount(codes[codes > 0]).tolist()
    return {reason: count for reason, count in zip(REASONS, counts) if count}


def lengths_of(measured: Measured) -> Lengths:
    fields, size = tuple(measured.lengths), len(measured.reasons)
    table = np.array(list(measured.lengths.values()), np.int64).reshape(len(fields), size)
    if table.max(initial=0) > LONGEST and measured.pieces is None:
        raise VarlenError(
            f"a sample has {table.max():,} steps, and measuring counts up to {LONGEST:,}. For a token file, pass "
            "separator= to DataFile; or pass it to build_loader with the recipe token_files, which needs no measuring"
        )
    counts = {"lengths": np.minimum(table, LONGEST, out=table)}
    counts |= {_ROWS + name: rows for name, rows in measured.rows.items()}
    counts |= {_LONGEST_ROW + name: longest for name, longest in measured.longest.items()}
    if measured.pieces is not None and measured.piece_lengths is not None:
        counts |= {_PIECES: measured.pieces, _PIECE_LENGTHS: measured.piece_lengths}
    arrays = {name: array.astype("<i4") for name, array in counts.items()} | {"reasons": measured.reasons}
    return Lengths(fields, arrays | {EXTRA + name: array for name, array in measured.extra.items()})


def signature_of(pipeline: Pipeline, passed: bool = False) -> dict[str, str]:
    """Digests of what `measure` used. `passed` says whether a tokenizer or processor was one of its arguments."""
    transforms = digests.of_transforms(pipeline)
    signature = {"fields": digests.of_fields(pipeline.recipe), **digests.of_encoders(pipeline)}
    signature |= {f"transform for {name!r}": transforms.get(name, "") for name in pipeline.fields}
    signature |= {"row": _rejecting_row(pipeline.recipe), "on_error": pipeline.recipe.on_error}
    return signature | {"tokens": digests.of_tokens(pipeline), "passed": "yes" if passed else ""}


def _rejecting_row(recipe: Recipe) -> str:
    """The width of a packed row if samples can be dropped for being wider, and otherwise empty."""
    row = recipe.batching.pack
    if recipe.on_error != "reject" or recipe.batching.concat or not isinstance(row, int):
        return ""
    limits = [recipe.fields[name].length.max for name in recipe.batching.by]
    return str(row) if any(limit is None or limit > row for limit in limits) else ""


def as_lengths(
    pipeline: Pipeline, given: Lengths | ArrayLike, knows_tokenizer: bool = True, reads: bool = True
) -> Lengths:
    """Check `measure`'s result against the recipe, or apply the recipe to a bare array of lengths.

    A sampler `reads` no sample, so it has no transforms, and need not be passed the tokenizer that `measure` was.
    """
    recipe, by = pipeline.recipe, pipeline.recipe.batching.by
    if not isinstance(given, Lengths):
        if len(by) != 1:
            raise VarlenError(
                f"one array cannot give the lengths of batching.by, which has {len(by)} fields. Pass measure's result"
            )
        return lengths_of(measure_lengths(pipeline, by[0], _checked(given)))
    own = signature_of(pipeline)
    theirs = {**own, **(given._signature or {})}  # earlier releases noted less
    if theirs["fields"] != own["fields"] and theirs["fields"] not in earlier_digests(recipe):
        raise VarlenError("these lengths were measured with other fields. Call measure with this recipe")
    if not pipeline.train and given.reasons.get("too_long") and _rejects_only_in_training(pipeline):
        raise VarlenError(
            "these lengths leave out samples that are too long, which evaluation must not lose. "
            "Call measure with train=False"
        )
    if theirs["row"] not in ("", own["row"]) and given.reasons.get("too_long"):
        raise VarlenError(
            f"these lengths leave out the samples that are wider than batching.pack: {theirs['row']}, which this "
            "recipe does not drop for that. Call measure with this recipe"
        )
    if (theirs["on_error"], own["on_error"]) == ("reject", "raise") and given.reasons.keys() - {"none", "too_short"}:
        raise VarlenError(
            f"these lengths leave out samples that were dropped under on_error: reject ({given.reasons}), which this "
            "recipe may take for errors. Call measure with this recipe"
        )
    compared = ("tokenizer", "processor") if knows_tokenizer or not theirs["passed"] else ()
    for name in own:
        if theirs[name] != own[name] and name.startswith((*compared, "transform") if reads else compared):
            raise VarlenError(
                f"these lengths were measured with another {name}, or only one side has one. Call measure with the "
                "tokenizer=, processor= and transforms= that are used here"
            )
    return given if theirs["tokens"] == own["tokens"] else replace(given, _tokens=None)


def _rejects_only_in_training(pipeline: Pipeline) -> bool:
    """Whether a sample can be dropped as too long by `source: outlier` alone, which evaluation does not allow."""
    lengths = [field.length for field in pipeline.recipe.fields.values()]
    by_source = any(length.policy is None and length.chosen == "reject" for length in lengths)
    by_name = any(length.policy and POLICIES[length.policy].may_reject for length in lengths)
    return by_source and not by_name and pipeline.recipe.on_error != "reject"


def _checked(given: ArrayLike) -> np.ndarray:
    expected = "expected measure's result, or one whole number of steps for each sample"
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        raise VarlenError(f"lengths is {brief(given)}; {expected}") from None
    if array.ndim != 1 or (array.dtype.kind not in "iuf" and array.size):
        raise VarlenError(f"lengths has shape {array.shape} and dtype {array.dtype}; {expected}")
    valid = (array >= 0) & (array <= np.int64(LONGEST))
    if array.dtype.kind == "f":
        valid &= array == np.floor(array)
    if not valid.all():
        index = int(valid.argmin())
        raise VarlenError(f"lengths[{index}] is {array[index]}; {expected}, from 0 to {LONGEST:,}")
    return array.astype(np.int64, copy=False)
