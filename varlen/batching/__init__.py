"""Length-aware batching: `measure` finds lengths, a planner forms and deals batches, a loader runs them."""

from varlen.batching.loader import build_loader
from varlen.batching.measuring import measure
from varlen.batching.sampler import build_sampler

__all__ = ["build_loader", "build_sampler", "measure"]
