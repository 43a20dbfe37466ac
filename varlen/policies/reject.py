"""A long sample is an outlier: drop it, and count it."""

from varlen.policies.base import Choice, Cut, declare_policy


@declare_policy("reject", may_reject=True)
def reject(cut: Cut) -> Choice:
    return None
