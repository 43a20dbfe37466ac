"""Policies and a kind as a user would add them, so that every property covers those too."""

import numpy as np

import varlen


@varlen.register_policy("every_other")
def every_other(cut):
    """Keeps fewer steps than fit, and rejects what is far too long."""
    return None if cut.length > 2 * cut.keep + 2 else list(range(0, cut.length, 2))[: cut.keep]


@varlen.register_policy("scatter", random=True)
def scatter(cut):
    steps = list(range(cut.length))
    while len(steps) > cut.keep:
        del steps[cut.draw(len(steps)) if cut.train else 0]
    return steps


@varlen.register_kind("backwards")
class Backwards(varlen.Kind):
    pad = 1

    def read(self, value):
        try:
            array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        except ValueError:
            raise varlen.SampleError("found rows of unequal length", "wrong_shape") from None
        return np.flip(array)
