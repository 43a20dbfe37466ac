"""How recipes have changed since 0.2: the shipped ones' budgets and new keys, and the keys that loading fills in."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from itertools import product
from typing import Any

from varlen.loading import digests
from varlen.loading.state import VERSION, version_of
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

_GAINED = [
    r', "outputs": \{"copy": [^}]*\}',  # tagging
    r'"also": \["negative"\], ',  # retrieval
    r'\{"key": "system", [^]]*?\{"key": "history", .*?"\}, ',  # alpaca
    r', "optional": true(, "role": "user")?(?=\}, \{"key": \{"each")',  # preferences and chat_preferences
    r'(?<=\]\}), "role": "assistant"',  # chat_preferences
    r'"channel": \{"key": "channel"\}, ',  # lhotse_fbank
]

_EARLIER_BUDGETS: dict[str, dict[str, Any]] = {
    "preferences chat_preferences multiple_choice clinic long_reviews long_classification": {"max_tokens": 8192},
    "lhotse_fbank nemo_fbank": {"max_seconds": 200.0, "max_tokens": 20_000},
    "wav2vec2_ctc": {"max_seconds": 100.0, "max_tokens": 1_600_000},
    "retrieval": {"max_tokens": 32768},
    "speech_ctc": {"max_tokens": 32000},
    "text_lines": {"max_tokens": 16384},
    "tagging": {"batch_size": 32},
}
_NO_BUDGET = {"batch_size": None, "max_tokens": None, "max_seconds": None, "batch_unit": "rows"}


def former_budgets(recipe: Recipe, of_any: bool = False) -> list[dict[str, Any]]:
    """The budgets that a program which has this recipe today may have had under 0.2. Its own is the first.

    A key with a shipped recipe's value of today had that recipe's earlier value, unless the program overrode it. The
    shipped recipe is told by its `default_names` or else its fields. With `of_any`, every one is taken to be it.
    """
    budgets = [own := {key: getattr(recipe.batching, key) for key in _NO_BUDGET}]
    for names, earlier in _EARLIER_BUDGETS.items():
        for shipped in map(load_recipe, names.split()):
            if of_any or (recipe.default_names or {*recipe.fields}) == (shipped.default_names or {*shipped.fields}):
                kept = {key: value for key, value in own.items() if value != getattr(shipped.batching, key)}
                then = _NO_BUDGET | earlier | kept
                for values in product(*((own[key], then[key]) for key in own)):
                    budget = dict(zip(own, values))
                    if budget not in budgets and (budget["batch_size"] or budget["max_tokens"]):
                        budgets.append(budget)
    return budgets


def without_gained_keys(fields: dict[str, Any]) -> dict[str, Any]:
    text = re.sub("|".join(_GAINED), "", json.dumps(fields, sort_keys=True, default=str))
    return json.loads(text.replace('"case": "vocabulary"', '"case": "upper"'))  # wav2vec2_ctc


def as_loaded_then(recipe: Recipe) -> Recipe:
    """Without what 0.2 did not fill in: how a prompt is cut, and a follower's `pad.mode` and its waveform's clip."""
    written_fields = recipe.to_dict()["fields"]
    for name, field in recipe.fields.items():
        written = written_fields[name]
        if field.option("generate"):
            field = replace(field, length=_as_written(field.length, written.get("length"), "policy anchor cut_first"))
        if leader := recipe.fields.get(field.follows or ""):
            field = replace(field, pad=_as_written(field.pad, written.get("pad"), "mode"))
            if field.kind == "audio" and not (field.option("features") or leader.option("features")):
                clip_keys = "file offset duration sample_rate input_rate"
                field = replace(field, options=_as_written(field.options, written, clip_keys))
        recipe = recipe._with_field(field)
    return recipe


def earlier_digests(recipe: Recipe) -> tuple[str, str]:
    """What 0.2 and 0.1 noted of these fields in the lengths that they measured."""
    return digests.of_fields(then := as_loaded_then(recipe)), digests.of_fields(then, ("pad", "outputs"))


def _as_written(section: Any, written: dict[str, Any] | None, keys: str) -> Any:
    given = {key: value for key, value in (written or {}).items() if value is not None}
    return replace(section, **{key: given.get(key, getattr(type(section), key)) for key in keys.split()})


def without_overlap(recipe: Recipe) -> Recipe | None:
    """The recipe as 0.2 read it, if it splits with an overlap that it does not write; else None."""
    for name, field in recipe.fields.items():
        if field.length.overlap and recipe.to_dict()["fields"][name]["length"].get("overlap") is None:
            return load_recipe(recipe, [f"fields.{name}.length.overlap=0"])
    return None


def had_no_overlap(state: Any) -> bool:
    """Whether the state is one of 0.2 or earlier, or a later one of a run that was resumed from such a state."""
    if version_of(state) < VERSION:
        return True
    return not any(str(key).endswith(".length.overlap") for key in state.get("settings") or ())
