"""A transformers processor for pictures: the tokens that a picture becomes, and the model's inputs for a batch."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from varlen._util.extras import require
from varlen._util.internals import predicted_picture_tokens
from varlen.errors import RecipeError, SampleError, VarlenError

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BatchFeature, ProcessorMixin

Size = tuple[int, int]
_TEXT_KEYS = ("input_ids", "attention_mask")
_PROBE_SIZE = (64, 64)
_MOST_SIZES = 65536


class PictureInputs(NamedTuple):
    """What a model takes for the pictures of a batch."""

    tensors: dict[str, torch.Tensor]  # pixel_values and the like
    token_types: dict[str, dict[int, int]]  # for each key with a value for every token: the value of a picture's ids


class PictureProcessor:
    """The processor's picture token stands once for each picture in a rendered chat, and is expanded to many."""

    def __init__(self, processor: ProcessorMixin, where: str) -> None:
        template = getattr(processor, "chat_template", None)
        self.chat_template: str | None = template.get("default") if isinstance(template, Mapping) else template
        self.token = str(getattr(processor, "image_token", None) or "")
        if not (self.token and hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
            raise RecipeError(
                f"{where}: {type(processor).__name__} does not put pictures into texts. Give the processor of a "
                "vision-language model, or give only its tokenizer"
            )
        self.keys = tuple(name for name in processor.model_input_names if name not in _TEXT_KEYS)
        self._processor = processor
        self._where = where
        self._by_size: dict[tuple[Size, bool], str] = {}
        self._by_layout: dict[Hashable, str] = {}

    def expansion(self, size: Size, has_others: bool) -> str:
        """The text that a picture of this size becomes. Some processors give fewer tokens to one of several.

        The processor is run on a blank picture, and only once for all sizes that it says it lays out alike.
        """
        if (size, has_others) not in self._by_size:
            if len(self._by_size) >= _MOST_SIZES:
                self._by_size.clear()
            self._by_size[size, has_others] = self._expansion(size, has_others)
        return self._by_size[size, has_others]

    @functools.cached_property
    def token_keys(self) -> list[str]:
        """The processor's keys that have a value for every token, by which the model treats pictures apart."""
        return list(self._token_types(self._run([self.token], [[_blank(_PROBE_SIZE)]])))

    @property
    def has_own_positions(self) -> bool:
        """Whether the model works out positions from each picture's grid of patches."""
        return any("grid" in name for name in self.keys)

    def inputs(self, images: list[list[Image]], ids: np.ndarray | None = None) -> PictureInputs:
        """The inputs for each sample's pictures. `ids` are those that stand for the pictures in the batch."""
        result = self._run([self.token * len(sample) for sample in images], images)
        if ids is not None:
            commonest = np.bincount(ids).argmax()
            made, promised = int((result["input_ids"] == commonest).sum()), int((ids == commonest).sum())
            if made != promised:
                raise VarlenError(
                    f"{self._where}: the processor gave the pictures {made} tokens, where their sizes promised "
                    f"{promised}. It must give every picture of one size the same tokens"
                )
        token_types = self._token_types(result)
        tensors = {key: value for key, value in result.items() if key not in (*_TEXT_KEYS, *token_types)}
        return PictureInputs(tensors, token_types)

    def _expansion(self, size: Size, has_others: bool) -> str:
        count, grid = predicted_picture_tokens(self._processor, size)
        for layout in ((count, has_others), (count, has_others, grid)):
            if layout in self._by_layout:
                return self._by_layout[layout]
        text = self._expand_blank(size, has_others)
        ids = np.array(self._processor.tokenizer.encode(text, add_special_tokens=False))
        repeated = np.flatnonzero(ids == np.bincount(ids).argmax())
        if count is not None and count in (len(repeated), len(ids)):
            if repeated[-1] - repeated[0] + 1 == len(repeated):  # one run of tokens, which their number decides
                self._by_layout[count, has_others] = text
            elif grid is not None:  # tiles, with tokens between their rows
                self._by_layout[count, has_others, grid] = text
        return text

    def _expand_blank(self, size: Size, has_others: bool) -> str:
        count = 1 + has_others
        result = self._run([self.token * count], [[_blank(size)] * count], return_text_replacement_offsets=True)
        if replacements := result.get("text_replacement_offsets"):
            return replacements[0][0]["replacement"]
        ids = self._run([self.token], [[_blank(size)]])["input_ids"][0] if has_others else result["input_ids"][0]
        return self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _run(self, texts: list[str], images: list[list[Image]], **options: bool) -> BatchFeature:
        # Padding is asked for only where it is needed, since not every tokenizer has a pad token.
        padding = {"padding": True} if len(texts) > 1 else {}
        try:
            return self._processor(
                text=texts, images=images, add_special_tokens=False, return_tensors="pt", **padding, **options
            )
        except Exception as error:  # processors raise many kinds
            sizes = [image.size[::-1] for sample in images for image in sample]
            raise SampleError(f"the processor refuses pictures of the sizes {sizes} ({error}); resize them") from error

    def _token_types(self, result: Mapping[str, torch.Tensor]) -> dict[str, dict[int, int]]:
        ids = result["input_ids"]
        found = {}
        for key, value in result.items():
            if key.endswith("token_type_ids"):
                found[key] = dict(zip(ids[value != 0].tolist(), value[value != 0].tolist()))
            elif "cross_attention" in key:
                raise RecipeError(f"{self._where}: its model attends to pictures by {key}, which varlen cannot make")
        return found


def _blank(size: Size) -> Image:
    return require("PIL.Image", "image", "A picture in a chat").new("RGB", size[::-1])
