"""Check the keys that a processor adds for a chat's pictures, against the processor itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import torch

from varlen.testing.cutting import own_places
from varlen.testing.sequences import GroupChecker

_TEXT_KEYS = ("input_ids", "attention_mask")


def check_pictures(group: GroupChecker, batch: Mapping[str, object]) -> None:
    """The batch must have what the processor makes of the pictures whose tokens it kept, and nothing without any."""
    field, contract = group.leader, group.contract
    pictures = contract.pictures[field.name]
    in_picture = np.zeros((group.grid.rows, group.grid.width), bool)
    images: list[list[object]] = []
    for number, (track, kept) in enumerate(zip(group.tracks, group.kept)):
        images.append([])
        for steps, photo in track.reading.pictures:
            if (own := np.isin(kept[: track.size], own_places(track.reading)[steps])).any():
                in_picture[group.grid.cells(number)] |= own
                images[-1].append(photo.read())
    expected = {}
    if any(images):
        texts = [pictures.token * len(own) for own in images]
        options = {"add_special_tokens": False, "padding": len(texts) > 1, "return_tensors": "pt"}
        expected = dict(cast(Callable, contract.processors[field.name])(text=texts, images=images, **options))
    for key in (key for key in {*pictures.keys, *expected} if key not in _TEXT_KEYS):
        found, wanted = batch.get(key), expected.get(key)
        if wanted is not None and key.endswith("token_type_ids"):
            typed = np.isin(group.found[field.name], expected["input_ids"][wanted != 0].numpy())
            wanted = torch.from_numpy(in_picture & typed) * wanted.max()
        if not (found is wanted or (isinstance(found, torch.Tensor) and wanted is not None and found.equal(wanted))):
            raise AssertionError(
                f"field {field.name!r}, key {key!r}: it is not what the processor makes of the "
                f"{sum(len(own) for own in images)} pictures whose tokens are in the batch"
            )
