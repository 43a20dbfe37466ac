"""Length caches of versions 1 and 2, which have today's arrays under other keys and names.

Neither knows the files that samples name, or the values of a data set of the user's own class. Where those matter, the
data is measured again. The digests here must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.loading import digests
from varlen.loading.cache.records import digest
from varlen.loading.measurer import Measurer
from varlen.loading.migrations.recipes import without_gained_keys


def earlier_names(measurer: Measurer, key: str) -> list[str]:
    """What earlier releases would have called the cache in a folder. `key` is today's, and that of version 2."""
    facts = [[key, measurer.name, _contents_v2(measurer)], _key_v1(measurer)]
    return [f"lengths-{measurer.size}-{digests.of_json(each)}.npz" for each in facts]


def upgrade_header(header: dict[str, Any], today: dict[str, Any], measurer: Measurer) -> dict[str, Any] | None:
    """The header in the terms of `today`, which a fresh cache would have. None if it may be out of date."""
    is_known = (measurer.reader.in_memory or measurer.reader.tells_changes) and not today["files"]
    # Chats are read otherwise since version 2, so its tokens would never be found, and a few lengths may differ.
    if header["version"] == 2 and any(field.option("chat") for field in measurer.pipeline.recipe.fields.values()):
        return None
    if not is_known or (header.get("contents") and header["contents"] != _contents_v2(measurer)):
        return None
    key = today["key"] if header["version"] == 1 and header.get("key") == _key_v1(measurer) else header.get("key")
    return {**today, "key": key, "samples": header["samples"]}


def _key_v1(measurer: Measurer) -> str:
    pipeline, recipe = measurer.pipeline, measurer.pipeline.recipe
    fields = {name: field for name, field in recipe.to_dict()["fields"].items() if field}
    for name, tokenizer in pipeline.tokenizers.items():
        fields[name]["tokenizer"] = digests.behavior_of(tokenizer)
    for name, transform in pipeline.transforms.items():
        fields[name]["transform"] = getattr(transform, "__qualname__", type(transform).__qualname__)
    facts = [list(fields), without_gained_keys(fields), recipe.on_error, recipe.batching.pack, pipeline.train]
    return f"{digests.of_json(facts)}-{internals.dataset_fingerprint(measurer.dataset)}"


def _contents_v2(measurer: Measurer) -> str:
    """Changes with every text of a data set in memory, and with the size of every other value."""
    return digests.of_bytes(measurer.map(_texts_and_sizes, range(measurer.size))) if measurer.reader.in_memory else ""


def _texts_and_sizes(pipeline: Pipeline, samples: Sequence[object]) -> bytes:
    parts = []
    for field, _, fetch in digests.given_values(pipeline, samples):
        for value in fetch():
            size = (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
            text = digest(value, b"") if field.name in pipeline.tokenizers else None
            parts.append(text or f"{size if value is not None else None};".encode())
    return b"".join(parts)
