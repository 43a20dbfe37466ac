"""A digest of a data set that is in memory, which can be edited without any sign that a cache could look for."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

from varlen.collate.pipeline import Pipeline
from varlen.kinds.lookup import common_type
from varlen.loading.cache.records import digest


def of_contents(pipeline: Pipeline, chunks: Iterable[Sequence[object]]) -> str:
    """Changes with every text, and with the size of every other value. A path counts only by being there."""
    total = hashlib.sha256()
    for samples in chunks:
        form = common_type(samples)
        for name, member in pipeline.fields.items():
            for which, key in (
                (at, key) for at, each in enumerate(member.reader.inputs) for key in range(len(each.keys))
            ):
                values = member.reader.given(samples, form, which, key)
                texts = (
                    [digest(value, b"") for value in values] if name in pipeline.tokenizers else [None] * len(values)
                )
                total.update(b"".join([text or _size(value) for text, value in zip(texts, values)]))
    return total.hexdigest()[:16]


def _size(value: object) -> bytes:
    size = (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
    return f"{size if value is not None else None};".encode()
