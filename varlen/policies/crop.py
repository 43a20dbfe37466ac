"""Keep one stretch, at the anchor."""

import numpy as np

from varlen.policies.base import Choice, Cut, declare_policy


@declare_policy("crop", anchored=True)
def crop(cut: Cut) -> Choice:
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
