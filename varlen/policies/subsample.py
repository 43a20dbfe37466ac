"""Keep evenly spaced steps, the first and the last among them."""

import numpy as np

from varlen.policies.base import Choice, Cut, declare_policy


@declare_policy("subsample")
def subsample(cut: Cut) -> Choice:
    return np.rint(np.linspace(0, cut.length - 1, cut.keep)).astype(np.int64)
