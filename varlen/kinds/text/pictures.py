"""Pictures in chats: their places in the messages, the tokens that they become, and the model's inputs for them."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist

from varlen._util.extras import raise_if_import_failed, require
from varlen._util.internals import predicted_picture_tokens
from varlen._util.memo import memoized
from varlen.errors import RecipeError, SampleError, VarlenError
from varlen.features.chat.messages import ASSISTANT, USER, Json, Message, parts_of, text_of, text_part
from varlen.io.images.photos import Photo
from varlen.io.images.volumes import picture_in
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import step_numbers
from varlen.layout.place import Placement
from varlen.layout.truncation import Truncation
from varlen.recipe.registry import POLICIES
from varlen.recipe.schema import Field

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BatchFeature, ProcessorMixin

FLASH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_TEXT_KEYS = ("input_ids", "attention_mask")
_IMAGE: Json = {"type": "image"}
_PLACEHOLDER = "<image>"  # how ShareGPT files mark a picture's place in a text


def place_pictures(messages: list[Message], listed: object, root: Path | None) -> list[tuple[int, Photo]]:
    """The chat's pictures, each with its message's position. The messages are left with a bare image part for each.

    A picture is in its part, or is the next of those `listed`. Where no part asks for a listed picture, `<image>` in
    a text does; where nothing does, they go before the text of the first user message.
    """
    is_list = isinstance(listed, list | tuple) or (isinstance(listed, np.ndarray) and listed.dtype.kind in "OU")
    pictures = [] if listed is None else list(listed) if is_list else [listed]  # type: ignore[call-overload]
    if pictures and not _open_places(messages):
        for message in messages:
            if message["role"] != ASSISTANT and _PLACEHOLDER in text_of(message):
                message["content"] = [each for part in parts_of(message) for each in _split_at_placeholders(part)]
        if not _open_places(messages):
            first = next((message for message in messages if message["role"] == USER), messages[0])
            first["content"] = [_IMAGE] * len(pictures) + parts_of(first)
    if (places := _open_places(messages)) != len(pictures):
        raise SampleError(
            f"its messages have places for {places} pictures, and it lists {len(pictures)}. Make them agree, or set "
            "chat.images to the key of its pictures",
            "wrong_shape",
        )
    photos = []
    for at, parts in enumerate(map(parts_of, messages)):
        for place, part in enumerate(parts):
            if part["type"] == "image":
                photos.append((at, Photo(pictures.pop(0) if picture_in(part) is None else part, root)))
                parts[place] = _IMAGE
    return photos


def _open_places(messages: list[Message]) -> int:
    return sum(part["type"] == "image" and picture_in(part) is None for each in messages for part in parts_of(each))


def _split_at_placeholders(part: Json) -> list[Json]:
    if part["type"] != "text":
        return [part]
    return [_IMAGE if text == _PLACEHOLDER else text_part(text) for text in re.split("(<image>)", part["text"]) if text]


class Pictures:
    """Runs a processor, and adds `keys` to a batch. Outputs of the field that have one of these keys are left to it.

    The processor's picture token stands once for each picture in a rendered chat, and is expanded to many.
    """

    def __init__(self, processor: ProcessorMixin, field: Field, pack: int | str | None) -> None:
        self._processor, self._token = processor, str(getattr(processor, "image_token", None) or "")
        self._where, policy = f"fields.{field.name}", field.length.chosen
        self.keys = tuple(name for name in processor.model_input_names if name not in _TEXT_KEYS)
        if not (self._token and hasattr(processor, "tokenizer")) or "cross_attention_mask" in self.keys:
            raise RecipeError(
                f"{self._where}.processor: {type(processor).__name__} does not put pictures into texts. Give the "
                "processor of a vision-language model without cross-attention, or give only its tokenizer"
            )
        if field.length.splits or POLICIES[policy].random or policy == "subsample":
            raise RecipeError(
                f"{self._where}.length.policy: found {policy!r}, which cuts anywhere, and a picture's tokens must stay "
                "together. Choose crop or reject"
            )
        self._by_layout: dict[Hashable, str] = {}
        self._had_peers, self._multiple = _has_peers(), field.pad.multiple_of
        self._needs_blank = not field.option("generate")
        own_positions = any("grid" in name for name in self.keys)  # the model makes them from each grid of patches
        is_qwen = own_positions and any(each.__name__.startswith("Qwen") for each in type(processor).__mro__)
        positions_key = field.output_key("positions") if field.has_preset else None
        self._positions_key = positions_key if is_qwen else None
        if self._positions_key:  # its vision tower would get flash attention's offsets too, so they are left out
            self.keys += (self._positions_key, *FLASH_KEYS)
        elif pack is not None and (own_positions or any(key.endswith("token_type_ids") for key in self._blank)):
            raise RecipeError(
                f"batching.pack: the model of {field.name}'s processor makes its own positions or attention mask for "
                "pictures, and would not keep packed samples apart. Remove it, or for Qwen-VL set outputs: huggingface"
            )
        elif positions_key and own_positions:
            raise RecipeError(
                f"{self._where}.pad.side: left padding gives position_ids, and this model must make its own positions "
                "for pictures. Pad on the right, or set outputs: {preset: huggingface, positions: false}"
            )

    def _run(self, images: list[list[Image]], **options: bool) -> BatchFeature:
        """What the processor gives for texts that hold each sample's pictures and nothing else."""
        texts = [self._token * len(own) for own in images]
        if len(texts) > 1:  # padding is asked for only where it is needed, since not every tokenizer has a pad token
            options["padding"] = True
        try:
            return self._processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt", **options)
        except Exception as error:  # processors raise many kinds
            raise_if_import_failed(error, "The processor")
            sizes = [image.size[::-1] for own in images for image in own]
            raise SampleError(f"the processor refuses pictures of the sizes {sizes} ({error}); resize them") from error

    @functools.cached_property
    def _blank(self) -> BatchFeature:
        """The inputs of a small blank picture."""
        can_split = hasattr(self._processor.image_processor, "do_image_splitting")
        return self._run([[_blank_picture((64, 64))]], **({"do_image_splitting": False} if can_split else {}))

    @memoized
    def expansion(self, size: tuple[int, ...], has_others: bool) -> str:
        """The text that a picture of this size becomes. Some processors give fewer tokens to one of several.

        The processor is run on a blank picture, and only once for all sizes that it says it lays out alike.
        """
        count, grid = predicted_picture_tokens(self._processor, (size[0], size[1]))
        if known := self._by_layout.get((count, has_others)) or self._by_layout.get((count, has_others, grid)):
            return known
        picture, tokenizer = _blank_picture(size), self._processor.tokenizer
        result = self._run([[picture] * (1 + has_others)], return_text_replacement_offsets=True)
        if replacements := result.get("text_replacement_offsets"):
            text = replacements[0][0]["replacement"]
        else:
            result = self._run([[picture]]) if has_others else result
            text = tokenizer.decode(result["input_ids"][0], clean_up_tokenization_spaces=False)
        ids = np.array(tokenizer.encode(text, add_special_tokens=False))
        repeated = np.flatnonzero(_is_commonest(ids))
        if count in (len(repeated), len(ids)):
            if np.ptp(repeated) + 1 == len(repeated):  # one run of tokens, which their number decides
                self._by_layout[count, has_others] = text
            elif grid is not None:  # tiles, with tokens between their rows
                self._by_layout[count, has_others, grid] = text
        return text

    def spare(self) -> tuple[int, int] | None:
        """The padding that a batch without pictures needs, if any, and the multiple of columns that it widens in.

        A rank without a picture would skip the vision tower, and the others would wait for it. So it gets a blank
        one, whose tokens lie in the padding: no real token sees them, and its gradient is zero.
        """
        if self._needs_blank and (self._had_peers or _has_peers()):
            return int(_is_commonest(self._blank["input_ids"]).sum()), self._multiple
        return None

    def make_room(self, column: Column, truncation: Truncation, place: Placement) -> None:
        """Widen a batch until its padding has room for the blank picture, if it gets one."""
        if place.rows and (spare := self.spare()) and not any(_kept_pictures(column, truncation)):
            lacking = spare[0] - (place.rows * place.width - sum(place.filled))
            place.width += max(math.ceil(lacking / place.rows / self._multiple), 0) * self._multiple

    def write(
        self, column: Column, truncation: Truncation, place: Placement, ids: np.ndarray, faults: Faults
    ) -> dict[str, torch.Tensor]:
        """`ids` are the batch's, as `[rows, width]`. A picture that cannot be decoded is added to `faults`."""
        kept, real = _kept_pictures(column, truncation), ids[place.mask]
        # Where each picture lies among the batch's real tokens. A model takes pictures in that order.
        spans = [slice(at + steps.start, at + steps.stop) for at, own in zip(place.offsets(), kept) for steps, _ in own]
        inputs: dict[str, torch.Tensor] = {}
        if spans:
            inputs = self._inputs(kept, real[np.r_[tuple(spans)]], faults)
        elif place.rows and self.spare():
            inputs = {key: value.clone() for key, value in self._blank.items()}
            tokens = inputs["input_ids"].numpy()[_is_commonest(inputs["input_ids"])]
            ids.put(np.flatnonzero(~place.mask)[: len(tokens)], tokens)
        per_token = {key: np.zeros_like(real) for key in inputs if key.endswith("token_type_ids")}
        for key, flat in per_token.items():
            types = dict(zip(inputs["input_ids"][inputs[key] != 0].tolist(), inputs[key][inputs[key] != 0].tolist()))
            for span in spans:
                flat[span] = [types.get(token, 0) for token in real[span].tolist()]
        if self._positions_key:
            per_token[self._positions_key] = self._qwen_positions(place.positions(), spans, inputs)
        tensors = {key: value for key, value in inputs.items() if key not in (*_TEXT_KEYS, *per_token)}
        for key, flat in per_token.items():
            tensors[key] = torch.zeros(*flat.shape[:-1], *ids.shape, dtype=torch.int64)
            tensors[key].numpy()[..., place.mask] = flat
        return tensors

    def _inputs(
        self, kept: list[list[tuple[range, Photo]]], ids: np.ndarray, faults: Faults
    ) -> dict[str, torch.Tensor]:
        """The inputs for the pictures, for which `ids` stand in the batch; none, if a sample is at fault."""
        images = try_each(lambda own: [photo.read() for _, photo in own], kept, faults, [])
        if faults:
            return {}
        try:
            inputs = dict(self._run(images))
        except SampleError:
            try_each(lambda own: own and self._run([own]), images, faults, None)
            if faults:
                return {}
            raise
        promised = ids[_is_commonest(ids)]
        if (made := int((inputs["input_ids"] == promised[0]).sum())) != len(promised):
            raise VarlenError(
                f"{self._where}.processor: the processor gave the pictures {made} tokens, where their sizes promised "
                f"{len(promised)}. It must give every picture of one size the same tokens"
            )
        return inputs

    def _qwen_positions(self, positions: np.ndarray, spans: list[slice], inputs: dict[str, torch.Tensor]) -> np.ndarray:
        """`[4, steps]`: the text's `positions`, which restart with each sample, and then time, height and width.

        A picture's tokens, which are one of `spans`, count rows and columns from where it stands. The text
        behind it goes on from its longer side.
        """
        result = np.tile(positions, (4, 1))
        starts = np.append(np.flatnonzero(positions == 0), len(positions))
        for steps, grid in zip(spans, inputs.get("image_grid_thw", ())):
            height, width = (int(side) // self._processor.image_processor.merge_size for side in grid[1:])
            result[1:, steps] = result[1, steps.start] + np.indices((1, height, width)).reshape(3, -1)
            result[1:, steps.stop : starts[starts.searchsorted(steps.stop)]] -= height * width - max(height, width)
        return result


def _blank_picture(size: tuple[int, ...]) -> Image:
    return require("PIL.Image", "image", "A picture in a chat").new("RGB", size[::-1])


def _is_commonest(ids: np.ndarray | torch.Tensor) -> np.ndarray:
    """Which of the ids of pictures stand for their pixels, and not for their edges or rows."""
    return np.asarray(ids) == np.bincount(np.ravel(np.asarray(ids))).argmax()


def _has_peers() -> bool:
    """Whether this is one of several ranks. Before there is a process group, the launcher's variable tells."""
    is_in_group = dist.is_available() and dist.is_initialized()
    return (dist.get_world_size() if is_in_group else int(os.environ.get("WORLD_SIZE", 1))) > 1


def _kept_pictures(column: Column, truncation: Truncation) -> list[list[tuple[range, Photo]]]:
    """For each sample, the pictures that its cut has left, and their places among its kept tokens."""
    pictures: list[list[tuple[range, Photo]]] = [[] for _ in column.lengths]
    for at, length in enumerate(column.lengths):
        for steps, photo in column.text_marks_at(at).attachments or ():
            kept = step_numbers(truncation.cuts.get(at), length)
            if own := range(*kept.searchsorted([steps.start, steps.stop])):
                pictures[at].append((own, photo))
    return pictures
