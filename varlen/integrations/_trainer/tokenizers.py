"""The trainer's `processing_class` against the recipe's tokenizers, so that a model gets its own ids."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from varlen.collate.compiling import tokenizers_by_field
from varlen.errors import RecipeError
from varlen.features.tokenizers import Tokenizer, open_tokenizer
from varlen.features.tokenizers.huggingface import Transformers
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PROBE = "Sphinx of black quartz, judge my vow 12345."
_REMEDY = "To use the model's, pass loader_options={'tokenizer': processing_class}, or name no tokenizer in the recipe"


def tokenizers_for(recipe: Recipe, given: object, processing_class: object) -> object:
    """What to pass as `tokenizer=`: the ones `given`, and the trainer's for each field that has none.

    Raises:
        RecipeError: the recipe names tokenizers, and none has the vocabulary of the trainer's.
    """
    own: PreTrainedTokenizerBase = getattr(processing_class, "tokenizer", processing_class)
    if not hasattr(own, "all_special_ids"):
        return given
    try:
        takers = list(tokenizers_by_field(recipe, own))
    except RecipeError:  # no field takes a tokenizer
        return given
    by_field = dict(tokenizers_by_field(recipe, given))
    named = {name: by_field.get(name, recipe.fields[name].tokenizer) for name in takers}
    opened = {
        name: open_tokenizer(each, f"fields.{name}.tokenizer") for name, each in named.items() if each is not None
    }
    # An encoder-decoder model may have a vocabulary for each side, and the trainer holds only one of them.
    matching = [name for name, each in opened.items() if _same_ids(each, own, getattr(named[name], "alphabet", None))]
    if opened and not matching:
        name = next(iter(opened))
        raise RecipeError(
            f"fields.{name}.tokenizer: it has another vocabulary ({opened[name].size} ids) than the trainer's "
            f"processing_class ({own.name_or_path or type(own).__name__}, {len(own)} ids), so the model would train "
            f"on another model's ids. {_REMEDY}"
        )
    for name in matching:
        template = getattr(getattr(opened[name], "original", None), "chat_template", None)
        if recipe.fields[name].chat and own.chat_template not in (None, template):
            warnings.warn(
                f"fields.{name}.tokenizer has another chat template than the trainer's processing_class, which is "
                f"the one saved with the model. {_REMEDY}",
                stacklevel=3,
            )
    return {**by_field, **{name: own for name, each in named.items() if each is None}}


def _same_ids(recipes: Tokenizer, trainers: PreTrainedTokenizerBase, alphabet: str | None) -> bool:
    """Whether the recipe's ids mean the same to the trainer's tokenizer, which may have further tokens."""
    if isinstance(recipes, Transformers):
        return recipes.original is trainers or recipes.original.get_vocab().items() <= trainers.get_vocab().items()
    texts = [alphabet or _PROBE]
    return recipes.encode(texts) == open_tokenizer(trainers, "processing_class").encode(texts)


def padded_for(model: PreTrainedModel, recipe: Recipe) -> Recipe:
    """The recipe with the model's pad id, by which a classifier on a decoder finds each row's last token."""
    field = recipe.fields.get("input_ids")
    if field is None or field.pad.value is not None or not type(model).__name__.endswith("ForSequenceClassification"):
        return recipe
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    return recipe if pad is None else load_recipe(recipe, [f"fields.input_ids.pad.value={pad}"])
