"""Plan: from lengths and marks to kept steps, or a rejection. Nothing here sees data."""

from varlen.policies import crop, pad, reject, subsample, window  # noqa: F401 (they register themselves)
from varlen.policies.base import Cut, register_policy
from varlen.policies.planner import Planner

__all__ = ["Cut", "Planner", "register_policy"]
