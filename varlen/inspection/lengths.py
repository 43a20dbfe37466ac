"""A field's lengths, and what each policy would cost on them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1}


def quantiles(lengths: np.ndarray) -> dict[str, int]:
    if not len(lengths):
        return {}
    values = np.quantile(lengths, list(_QUANTILES.values()), method="lower")
    return dict(zip(_QUANTILES, map(int, values)))


def has_long_tail(lengths: np.ndarray) -> bool:
    """Whether a few samples dwarf the rest: three times the 95th percentile, or twenty times the median."""
    at = quantiles(lengths)
    return at["max"] > min(3 * at["p95"], 20 * at["median"]) and at["max"] > 32 and at["max"] > at["p90"]


def limit_for(lengths: np.ndarray) -> int:
    """A round `length.max`: for a long tail the highest usual percentile below it, else the 95th."""
    at = quantiles(lengths)
    steady = [high for low, high in (("p90", "p95"), ("p95", "p99")) if at[high] <= 3 * at[low]]
    below = "p90" if "p95" not in steady else steady[-1]
    length = max(at[below if has_long_tail(lengths) else "p95"], 1)
    step = 2 ** max(length.bit_length() - 4, 0)
    return math.ceil(length / step) * step


def histogram(lengths: np.ndarray, bins: int = 8) -> list[tuple[int, int, int]]:
    """Each bin's lowest and highest length, and its count. Bins widen geometrically under a long tail."""
    low, high = int(lengths.min()), int(lengths.max())
    spaced = (
        np.geomspace(max(low, 1), high + 1, bins + 1)
        if has_long_tail(lengths)
        else np.linspace(low, high + 1, bins + 1)
    )
    edges = np.unique([low, *np.round(spaced[1:-1]).astype(int), high + 1])
    counts = np.histogram(lengths, edges)[0]
    return [(int(start), int(stop) - 1, int(count)) for start, stop, count in zip(edges, edges[1:], counts)]


@dataclass(frozen=True)
class Cost:
    """What one policy costs. Each figure is a share: of the batches' steps, the data's steps, or its samples."""

    policy: str
    max: int | None
    padding: float
    steps_lost: float
    samples_cut: float
    samples_dropped: float


def costs(lengths: np.ndarray, limit: int, batch_size: int) -> list[Cost]:
    """Each built-in policy's cost at `limit`, with padding as in randomly drawn batches."""
    long, total = lengths > limit, max(int(lengths.sum()), 1)
    cut, share = np.minimum(lengths, limit), float(long.mean())
    rest = lengths[long] % limit
    pieces = np.concatenate([lengths[~long], np.full(int((lengths[long] // limit).sum()), limit), rest[rest > 0]])
    cutting = _padding(cut, batch_size), 1 - int(cut.sum()) / total if lengths.any() else 0.0, share, 0.0
    return [
        Cost("pad", None, _padding(lengths, batch_size), 0.0, 0.0, 0.0),
        *(Cost(policy, limit, *cutting) for policy in ("crop", "window", "subsample")),
        Cost("reject", limit, _padding(lengths[~long], batch_size), int(lengths[long].sum()) / total, 0.0, share),
        Cost("split", limit, _padding(pieces, batch_size), 0.0, 0.0, 0.0),
    ]


def _padding(lengths: np.ndarray, batch_size: int) -> float:
    """The expected share of padding in a randomly drawn batch."""
    if not lengths.any():
        return 0.0
    widths, counts = np.unique(lengths, return_counts=True)
    drawn = np.arange(min(batch_size, len(lengths)))
    fits = np.prod((counts.cumsum()[:, None] - drawn) / (len(lengths) - drawn), axis=1)  # the chance, for each width
    return float(1 - lengths.mean() / (widths @ np.diff(fits, prepend=0)))
