"""How a field reads its column: the options that follow from the column's values, and from the user's model."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

from varlen.errors import VarlenError
from varlen.features.processors import load_processor
from varlen.features.tokenizers import open_tokenizer
from varlen.inspection.survey import Column
from varlen.io.tables.cells import number

Options = dict[str, Any]

_USUAL_TOKENS = 4096  # the longest row to suggest: a model may take more, but few machines can train on it
_USUAL_BYTES = 16384
_MOST_PIXELS = {"picture": 512 * 512, "video": 256 * 256}  # larger ones are scaled down


@dataclass(frozen=True)
class Model:
    """The tokenizer for a suggested recipe, and what it tells about the model that will be trained.

    Attributes:
        name: what the recipe names. It is empty if the user gave no tokenizer, and then no keys are transformers'.
        given: a tokenizer object, which must be passed beside the recipe.
        family: `causal`, `encoder` or `seq2seq`.
        most_tokens: the longest text to suggest.
    """

    name: str = ""
    given: object = None
    family: str = "causal"
    most_tokens: int = _USUAL_BYTES

    @functools.cached_property
    def media_input(self) -> str | None:
        """The key under which the model takes audio or pictures, if a field can follow its processor."""
        if not self.name or self.given is not None:
            return None
        try:
            processor = load_processor(self.name, "tokenizer")
        except VarlenError:
            return None
        extractor = getattr(processor, "feature_extractor", processor)
        if hasattr(extractor, "sampling_rate"):
            return extractor.model_input_names[0]
        return "pixel_values" if hasattr(getattr(processor, "image_processor", None), "max_num_patches") else None


def model_of(tokenizer: Any) -> Model:
    """An encoder's tokenizer frames a text and has a mask token; an encoder-decoder's only ends it."""
    if tokenizer is None:
        return Model()
    if isinstance(tokenizer, os.PathLike) or (isinstance(tokenizer, str) and os.path.exists(tokenizer)):
        tokenizer = os.path.abspath(tokenizer)  # a recipe's paths start at the recipe, wherever that is saved
    opened, family = open_tokenizer(tokenizer, "tokenizer"), "causal"
    if opened.tail:
        has_decoder = getattr(opened, "decoder_start", lambda: None)() is not None
        family = "seq2seq" if has_decoder or opened.mask is None else "encoder"
    most = min(int(getattr(getattr(opened, "original", None), "model_max_length", _USUAL_TOKENS)), _USUAL_TOKENS)
    if isinstance(tokenizer, str):
        return Model(tokenizer, None, family, most)
    return Model(getattr(tokenizer, "name_or_path", "") or "bytes", tokenizer, family, most)


def reading(column: Column, options: Options, model: Model, tabular: bool) -> Options:
    """What to change in the `options` of a field that reads this column. None removes an option.

    Args:
        tabular: whether the data is delimited text, whose cells have no types.
    """
    kind = options["kind"]
    if kind == "label":
        return {"dtype": None} | _label(column, model, tabular)
    if "follows" in options:
        return _tags(column) if kind == "sequence_label" else {}
    if kind in ("text", "sequence_label"):
        return _tokens(column, options, model)
    if kind == "audio":
        return _audio(column, model)
    return _pixels(column, options, model) if kind != "line_image" and column.type in _MOST_PIXELS else {}


def _tokens(column: Column, options: Options, model: Model) -> Options:
    if "images" in options.get("chat", ()):
        without = {"tokenizer": "bytes_chat", "chat": options["chat"] | {"images": False}}
        return {"tokenizer": None, "processor": model.name} if model.name else without
    if "ctc" in options and model.media_input != "input_values":  # so nothing is known of the model's stride
        if model.name or column.type != "string":
            return {"tokenizer": model.name or (None if column.type == "ints" else "bytes"), "ctc": None}
        return {"tokenizer": {"alphabet": "".join(sorted(column.symbols))}, "ctc": {"input": options["ctc"]["input"]}}
    if isinstance(whisper := options.get("tokenizer"), dict) and not model.name.endswith(".en"):
        return {"tokenizer": whisper | {"huggingface": model.name}}
    if column.type == "ints":  # ids need no tokenizer, but the model's own knows the pad id
        return {"tokenizer": model.name or None, "eos": None, "case": None}
    if "chat" in options:
        return {"tokenizer": model.name or "bytes_chat", "chat": options["chat"] or True}
    return {"tokenizer": model.name or "bytes"}


def _audio(column: Column, model: Model) -> Options:
    options: Options = {"file": None if column.media.template == "{}" else column.media.template}
    if column.type == "frames":
        return options
    if model.media_input not in ("input_values", "input_features"):
        return options | {"mfcc": {"n_mfcc": 13, "deltas": 2}}
    # Until it has its policy: Whisper's extractor refuses a longer clip, which must be measured whole.
    length = {"policy": "split", "max": "30s"} if model.media_input == "input_features" else None
    return options | {"processor": model.name, "mfcc": None, "length": length}


def _pixels(column: Column, options: Options, model: Model) -> Options:
    if column.type == "picture" and model.media_input == "pixel_values":
        return {"processor": model.name, **dict.fromkeys(("size", "plane", "normalize"))}
    pixels, most = max(math.prod(shape.sizes[-2:]) for shape in column.shapes.values()), _MOST_PIXELS[column.type]
    if "area" in options.get("size", ()):
        return {"size": {"area": min(max(pixels, 128 * 128), most), "multiple_of": 32}}
    return {"size": {"max_pixels": most}} if pixels > most else {}


def _tags(column: Column) -> Options:
    if column.type == "spans":
        return {"classes": ["O", *(f"{place}-{label}" for label in sorted(column.distinct) for place in "BI")]}
    return {} if column.type == "ints" else {"classes": sorted(column.distinct)}


def _label(column: Column, model: Model, tabular: bool) -> Options:
    """A class, a number, a vector, or the list of the classes that a sample has."""
    if column.classes and (column.type != "int" or column.classes[0] != "0"):
        return {"classes": column.classes, "class_numbers": "names"}
    if column.type == "strings" or (column.type == "ints" and column.varies):
        names = sorted(column.distinct) if column.type == "strings" else range(max(column.distinct) + 1)
        return {"classes": list(map(str, names)), "multi": True}
    if column.type in ("ints", "floats"):
        return {"dtype": "float32" if column.type == "floats" or model.name else None}
    if column.type == "int":
        values = sorted(each for each in column.distinct if isinstance(each, int))
        is_from_one = values[0] == 1 and 1 < values[-1] <= 20 and not column.classes
        if is_from_one and (model.name or column.has_word("rating star")):
            values = list(range(1, values[-1] + 1))
        elif values != [-1, 1]:
            return {}
        return {"classes": list(map(str, values)), "class_numbers": "names"}
    numbers = [type(number(str(name))) for name in column.distinct]
    if column.type == "float" or (tabular and numbers.count(float) > len(numbers) / 2):
        return {"dtype": "float32"}  # in a table, numbers with a slip among them are no classes
    numbered = "names" if (tabular or column.types["int"]) and int in numbers else None
    return {"classes": sorted(map(str, column.distinct)), "class_numbers": numbered}
