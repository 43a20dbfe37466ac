"""The tokenizers and processors that are passed beside a recipe.

An object replaces a name among the recipe's `default_names`, as all those of a shipped recipe are. Any other name was
written by the user, who has then said two things, so the two must agree.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import Any

from varlen.errors import RecipeError, SampleError, brief
from varlen.features.processors import load_processor
from varlen.features.tokenizers import Tokenizer, open_tokenizer
from varlen.features.tokenizers.huggingface import Transformers
from varlen.kinds.tokens import TokenOptions
from varlen.recipe.options import options
from varlen.recipe.parsing import refuse
from varlen.recipe.schema import Field, Recipe
from varlen.recipe.text import TokenizerOptions

_PROBE = "Sphinx of black quartz, judge my vow 12345."


def _by_field(argument: str, given: object, takers: list[str], users: list[str]) -> Mapping[str, object]:
    """A dict may name any of the `takers`. A single object goes to the `users`."""
    if given is None or isinstance(given, Mapping):
        if strangers := [name for name in given or () if name not in takers]:
            raise refuse(
                argument, strangers[0], takers or [f"a field that takes a {argument}, of which the recipe has none"]
            )
        return given or {}
    if not users:
        raise RecipeError(f"{argument}: one was given, but the recipe has no field that would use it. Leave it out")
    return dict.fromkeys(users, given)


def tokenizers_by_field(recipe: Recipe, given: object) -> Mapping[str, object]:
    """One tokenizer for all serves the text fields and the labels that are text, but not an alphabet's."""
    takers = {name: field.options for name, field in recipe.fields.items() if isinstance(field.options, TokenOptions)}
    users = [
        name
        for name, own in takers.items()
        if not getattr(own, "classes", None) and not (recipe.fields[name].follows and own.tokenizer is None)
    ]
    without_alphabet = [name for name in users if not getattr(takers[name].tokenizer, "alphabet", None)]
    return _by_field("tokenizer", given, list(takers), without_alphabet or users)


def processors_by_field(recipe: Recipe, given: object) -> Mapping[str, object]:
    """One processor for all is offered to each field whose kind has the option."""
    takers = [name for name, field in recipe.fields.items() if "processor" in options(field.traits.Options)]
    return _by_field("processor", given, takers, takers)


def given_tokenizers(
    recipe: Recipe, tokenizers: Mapping[str, object], processors: Mapping[str, object]
) -> dict[str, object]:
    """The tokenizer that each field is given, by itself or as part of a processor, with the recipe's options set."""
    named = {name: getattr(recipe.fields[name].options, "processor", None) for name in processors}
    for name, written in named.items():
        if written and written not in recipe.default_names:
            _check_processor(recipe.fields[name], written, processors[name])
    result = dict(tokenizers)
    for name, field in recipe.fields.items():
        if not isinstance(field.options, TokenOptions) or (written := field.options.tokenizer) is None:
            continue
        own = TokenizerOptions(huggingface=written) if isinstance(written, str) else written
        source = own.huggingface or own.tiktoken or own.alphabet
        is_default, given = source in recipe.default_names, tokenizers.get(name)
        if given is None and not own.alphabet and (is_default or source in named.values()):
            given = getattr(processors.get(name), "tokenizer", None)
        if given is not None:
            result[name] = _with_options(given, own.options, recipe, f"fields.{name}.tokenizer.options")
            if not is_default:
                _check_tokenizer(field, written, str(source), result[name])
    return result


def _with_options(given: Any, written: Mapping[str, object], recipe: Recipe, where: str) -> object:
    """The tokenizer, or a copy on which the options that it lacks are set, such as Whisper's language."""
    written = {key: value for key, value in written.items() if isinstance(value, str | int | float | tuple)}
    if written and isinstance(given, str):
        given = getattr(open_tokenizer(given, where), "original", given)
    if not hasattr(given, "all_special_ids"):
        return given
    lacking = {key: value for key, value in written.items() if getattr(given, key, None) is None}
    given = _changed(given, lacking) if lacking else given
    for key, value in written.items():
        if (own := getattr(given, key)) == value or value in recipe.default_names:
            continue
        if key != "language" or _changed(given, {key: value})("a") != given("a"):  # "de" is "german"
            raise RecipeError(
                f"{where}.{key}: the recipe says {value!r}, and the tokenizer that was passed has {own!r}. "
                "Remove the option from the recipe, or load the tokenizer with it"
            )
    return given


def _changed(tokenizer: Any, changes: Mapping[str, object]) -> Any:
    tokenizer = copy.deepcopy(tokenizer)
    for key, value in changes.items():
        setattr(tokenizer, key, value)
    if hasattr(tokenizer, "set_prefix_tokens"):  # Whisper's reads its attributes only here
        tokenizer.set_prefix_tokens()
    return tokenizer


def _check_tokenizer(field: Field, written: str | TokenizerOptions, name: str, given: object) -> None:
    where = f"fields.{field.name}.tokenizer"
    try:
        named = open_tokenizer(written, where)
    except RecipeError:  # a name that cannot be loaded here, as on a machine without a network, says nothing
        return
    probe = getattr(written, "alphabet", None) or _PROBE
    is_chat = bool(field.option("chat"))
    if what := tokenizer_difference(named, open_tokenizer(given, where), is_chat, probe):
        raise _conflict(where, name, "tokenizer", f"another {what}")


def tokenizer_difference(named: Tokenizer, given: Tokenizer, is_chat: bool, probe: str = _PROBE) -> str | None:
    """What `given` does otherwise. It may have further tokens, and a pad token or chat template that `named` lacks."""
    if isinstance(named, Transformers) and isinstance(given, Transformers):
        if not named.original.get_vocab().items() <= given.original.get_vocab().items():
            return "vocabulary"
        if is_chat and named.original.chat_template not in (None, given.original.chat_template):
            return "chat template"
        if named.eos not in (None, given.eos):
            return "EOS token"
    try:
        return None if named.encode([probe]) == given.encode([probe]) else "vocabulary"
    except SampleError:  # it does not know these characters
        return "vocabulary"


def _check_processor(field: Field, name: str, given: object) -> None:
    where = f"fields.{field.name}.processor"
    try:
        named = load_processor(name, where, "AutoFeatureExtractor" if field.traits.audible else "AutoProcessor")
    except RecipeError:  # as for a tokenizer
        return
    ours, theirs = _settings(named), _settings(given)
    for key in ours if theirs else ():
        if theirs.get(key) != ours[key]:
            raise _conflict(where, name, "processor", f"{key}={brief(theirs.get(key))}, not {brief(ours[key])}")
    if field.traits.tokenized and hasattr(named, "tokenizer") and hasattr(given, "tokenizer"):
        what = tokenizer_difference(
            open_tokenizer(named.tokenizer, where), open_tokenizer(given.tokenizer, where), True
        )
        if what or getattr(named, "chat_template", None) not in (None, getattr(given, "chat_template", None)):
            raise _conflict(where, name, "processor", f"another {what or 'chat template'}")


def _settings(processor: Any) -> dict[str, object]:
    """How a processor, or an extractor by itself, makes features of sound or pictures."""
    part = getattr(processor, "feature_extractor", None) or getattr(processor, "image_processor", processor)
    settings = json.loads(part.to_json_string()) if hasattr(part, "to_json_string") else {}
    return {key: value for key, value in settings.items() if not key.endswith(("_class", "_type", "_version"))}


def _conflict(where: str, name: str, what: str, found: str) -> RecipeError:
    return RecipeError(
        f"{where}: the recipe names {brief(name)}, and the {what} that was passed has {found}. To use the one that "
        f"was passed, remove this key from the recipe, or add default_names: [{brief(name, 200)}]"
    )
