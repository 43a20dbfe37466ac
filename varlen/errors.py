"""The errors varlen raises, and the reasons under which it counts a rejected sample."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

# Length caches store a reason as its position here, so new ones go at the end.
REASONS = (
    "",  # the sample is kept
    "none",
    "too_long",
    "too_short",
    "too_many_protected",
    "no_targets",
    "ctc",
    "missing_key",
    "wrong_type",
    "wrong_shape",
    "lossy_cast",
    "not_finite",
    "out_of_range",
    "unknown_symbol",
    "follower_length",
    "missing_file",
    "corrupt_file",
    "too_large",
    "invalid",
    "geometry",
)


class VarlenError(ValueError):
    """The base of every error that varlen raises for bad input."""


class RecipeError(VarlenError):
    """A recipe cannot be built. The message starts with the dotted key at fault."""


class SampleError(VarlenError):
    """A sample cannot be read.

    Raise it with the cause and the remedy alone: the collator adds the field and the sample.

    Attributes:
        cause: what was found, what was expected and the remedy.
        reason: the name under which `on_error: reject` counts it.
        field: the recipe's field, once known.
        position: the sample's place in the list given to the collator, once known.
        index: the sample's index in the data set, where a loader or `measure` knows it.
    """

    def __init__(
        self,
        cause: str,
        reason: str = "invalid",
        field: str | None = None,
        position: int | None = None,
        index: int | None = None,
    ) -> None:
        place = [] if field is None else [f"field {field!r}"]
        if index is not None:
            place.append(f"sample {index} of the data set")
        elif position is not None:
            place.append(f"sample {position} of the batch")
        super().__init__(f"{', '.join(place)}: {cause}" if place else cause)
        self.cause = cause
        self.reason = reason if reason in REASONS[1:] else "invalid"
        self.field = field
        self.position = position
        self.index = index


class Rejection(SampleError):
    """A sample that the recipe itself turns away. It is counted, never raised to the user."""


class DataError(VarlenError):
    """A data file, or one line of it, cannot be read. Raise it without `path`: `DataFile` adds that."""

    def __init__(self, cause: str, line: int | None = None, path: object = None) -> None:
        place = ", ".join(str(part) for part in (path, line and f"line {line}") if part)
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause, self.line, self.path = cause, line, path


class MissingExtraError(VarlenError, ImportError):
    """An optional package is absent or broken. It is never counted as a bad sample."""


class NotWrittenWarning(UserWarning):
    """A cache cannot be written. The results are right, and the work will be done again."""


def nearest(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the closest spelling among `choices`, or nothing."""
    spellings = {str(choice).lower(): str(choice) for choice in choices}
    close = difflib.get_close_matches(str(word).strip().lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def brief(value: object, most: int = 60) -> str:
    """The value's `repr`, short enough for a message."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # an integer of thousands of digits, or endless nesting
        text = f"a huge {type(value).__name__}"
    return text if len(text) <= most else text[: most - 3] + "..."
