"""Processors and feature extractors of the `transformers` library, loaded by name."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from varlen._util.extras import require
from varlen.errors import RecipeError

if TYPE_CHECKING:
    from transformers import ProcessorMixin


def load_processor(name: str, where: str, loader: str = "AutoProcessor") -> ProcessorMixin:
    """The processor in a folder or on the hub. No code that comes with it is run.

    `where` is the recipe's key, for messages. `loader` names the auto class: `AutoFeatureExtractor` loads the audio
    half alone, which is all that a model without a tokenizer has.
    """
    require("transformers", "text", where)
    try:
        return _pretrained(name, loader) if os.path.isdir(name) else _from_hub(name, loader)
    except Exception as error:  # the hub's client and the auto classes raise many kinds
        cause = str(error).strip().partition("\n")[0]
        raise RecipeError(
            f"{where}: {name!r} cannot be loaded ({cause}). Give the Hugging Face name or the folder of a model "
            "that has a processor, or pass the object as processor="
        ) from error


def _pretrained(name: str, loader: str) -> ProcessorMixin:
    import transformers

    return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False)


_from_hub = functools.lru_cache(maxsize=8)(_pretrained)
