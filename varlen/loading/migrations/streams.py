"""Where a stream stood in a Trainer's checkpoint of varlen 0.1, which has only a count of optimizer steps."""

from __future__ import annotations

from contextlib import closing
from math import ceil
from typing import cast

from varlen.errors import VarlenError
from varlen.loading.block import SampleBlock
from varlen.loading.migrations.plans import rounds_in_version_1
from varlen.loading.position import Delivered, Position
from varlen.loading.ranks import Reader
from varlen.loading.sources.buffers import buffer_plans
from varlen.loading.sources.stream import StreamSource


def position_in_stream(source: StreamSource, optimizer_steps: int, accumulation: int) -> Position:
    """The stream is read again, in the buffers of then, which did not grow with the budget."""
    pipeline, job, reader = source.pipeline, source.job, Reader(*source.ranks.current(), 0, 1, False)
    size, epoch = job.buffer_size or pipeline.stream_buffer, 0
    while True:
        batches = 0  # of this epoch, before the buffer
        with closing(buffer_plans(job.streams, reader, size, Position(epoch))) as plans:
            for block in (cast(SampleBlock, plan.block) for plan in plans):
                rounds = rounds_in_version_1(block, pipeline.recipe.batching, epoch, reader.world_size)
                if (taken := optimizer_steps * accumulation - batches) < rounds:
                    earlier = {"version": 1, "taken": [[reader.world_size, taken]], "budget": {}}
                    return Position(epoch, False, Delivered(earlier=earlier), block.mark)
                batches += rounds
        if not batches:
            raise VarlenError("the stream gives no batch. Resume with the data of that time")
        optimizer_steps, epoch = optimizer_steps - ceil(batches / accumulation), epoch + 1
