"""From whatever the user has to a validated `Recipe`."""

from __future__ import annotations

import copyreg
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from varlen.errors import RecipeError, brief
from varlen.recipe import batching_rules, field_rules, outputs, yaml_text
from varlen.recipe.clock import PENDING
from varlen.recipe.parsing import parse
from varlen.recipe.references import resolve
from varlen.recipe.registry import load_built_ins
from varlen.recipe.rules import Rules
from varlen.recipe.schema import VERSION, Recipe
from varlen.recipe.shipped import shipped_data

Config = str | os.PathLike[str] | Mapping[Any, Any] | Recipe


def load_recipe(cfg: Config, overrides: Iterable[str] = ()) -> Recipe:
    """Load and validate a recipe.

    Args:
        cfg: a YAML file's path, a shipped recipe's name, a dict, a `DictConfig` or a `Recipe`.
        overrides: dotted items such as `"fields.scan.length.max=48"`; `KEY=null` removes a key.

    Raises:
        RecipeError: with the dotted key at fault, its value and what is allowed.

    >>> load_recipe({"fields": {"x": {"kind": "text"}}}, ["fields.x.length.max=48"]).fields["x"].length.max
    48
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(cfg, Recipe):
        return load_resolved(resolve(cfg.to_dict(), overrides, resolved=True)) if overrides else cfg
    if isinstance(cfg, Mapping):
        return load_resolved(resolve(cfg, overrides))
    if not isinstance(cfg, str | os.PathLike):
        raise RecipeError(
            f"found {brief(cfg)}; a recipe is a YAML path, a shipped name, a dict, a DictConfig or a Recipe"
        )
    path = Path(os.path.expanduser(cfg))
    if not os.path.exists(path) or os.path.isdir(path):
        return load_resolved(resolve(shipped_data(str(cfg)), overrides))
    data = resolve(yaml_text.read_file(path), overrides)
    _locate_tokenizers(data, path.parent)
    return load_resolved(data)


def _locate_tokenizers(data: dict[str, Any], folder: Path) -> None:
    """A tokenizer file or folder that lies beside the recipe is found from any working directory."""
    fields = data.get("fields")
    for field in fields.values() if isinstance(fields, dict) else ():
        name = field.get("tokenizer") if isinstance(field, dict) else None
        if isinstance(name, str) and name not in ("", "bytes", "bytes_chat"):
            beside = folder / name.replace("\\", "/")
            if not os.path.exists(name) and os.path.exists(beside):
                field["tokenizer"] = str(beside.absolute())


def with_processors(recipe: Recipe, given: Mapping[str, object]) -> Recipe:
    """The recipe with all that its processors decide: those `given` by field, and those that it names.

    A speech model's extractor tells the sample rate, the limit and the layout. `load_recipe` loads none, and so
    needs no network.
    """
    shaped = {name: field for name, field in recipe.fields.items() if field.options.shaped_by_processor}
    if any(name in given or field.clock == PENDING for name, field in shaped.items()):
        return load_resolved(recipe.to_dict(), given)
    return recipe


def load_resolved(data: dict[str, Any], processors: Mapping[str, object] | None = None) -> Recipe:
    """The recipe for plain data without references. Pickled recipes name this function, so it stays here."""
    load_built_ins()
    version = data.get("version")
    if type(version) is int and version > VERSION:
        raise RecipeError(f"version: found {brief(version)}; this varlen reads version {VERSION}. Upgrade varlen")
    recipe = parse(Recipe, data)
    of_fields = {name: Rules(f"fields.{name}", data["fields"][name]) for name in recipe.fields}
    recipe = field_rules.resolve_fields(recipe, of_fields, processors)
    recipe = batching_rules.resolve_batching(recipe, Rules("batching", data.get("batching") or {}), of_fields)
    recipe = outputs.resolve_outputs(recipe, of_fields)
    return dataclasses.replace(recipe, _written=json.dumps(data))


copyreg.pickle(Recipe, lambda recipe: (load_resolved, (recipe.to_dict(),)))
