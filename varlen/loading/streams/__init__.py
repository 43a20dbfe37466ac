"""Batching an `IterableDataset`, whose lengths are not known ahead.

A stream is cut into buffers, and each buffer is planned as a small data set of its own. A *reader* is
a process that iterates the stream: each worker, or the loader's own process if it has none.
"""

from varlen.loading.streams.replicated import ReplicatedStream
from varlen.loading.streams.sharded import ShardedStream

__all__ = ["ReplicatedStream", "ShardedStream"]
