"""The truncate stage: from lengths and marks to kept steps, pieces or a rejection. Nothing here sees data."""

from varlen.policies.base import Cut, register_policy
from varlen.policies.truncator import Truncator

__all__ = ["Cut", "Truncator", "register_policy"]
