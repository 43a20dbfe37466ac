"""The length belongs to the task, so nothing may be cut."""

from varlen.errors import SampleError
from varlen.policies.base import Choice, Cut, declare_policy


@declare_policy("pad")
def pad(cut: Cut) -> Choice:
    raise SampleError(
        "with source: task nothing is cut. Raise length.max, or say source: noise to crop or source: outlier to reject",
        "too_long",
    )
