"""A long sample is an outlier: drop it, and count it."""

from varlen.policies.base import Choice, Cut, register_policy


@register_policy("reject")
def reject(cut: Cut) -> Choice:
    return None
