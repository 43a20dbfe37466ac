"""Batches of variable-length samples for PyTorch, from a short recipe.

The names here, in `varlen.testing` and in `varlen.integrations` are public. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from varlen.attention import block_mask
from varlen.batch import Batch
from varlen.collator import Collator, build_collator
from varlen.errors import RecipeError, SampleError, VarlenError
from varlen.io.tables import DataFile
from varlen.kinds import Kind, register_kind
from varlen.policies import Cut, register_policy
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from varlen.inspection.check.checking import check
    from varlen.inspection.show.showing import show
    from varlen.inspection.suggest.suggesting import suggest
    from varlen.io.corpus import TokenWindows, split_tail
    from varlen.io.download import load_text
    from varlen.loading import BatchSampler, Lengths, Loader, build_loader, build_sampler, measure
    from varlen.recipe.json_schema import recipe_schema

# What a collator does not need is imported when it is first used, which keeps `import varlen` quick.
_LATER = {
    "inspection.check.checking": ("check",),
    "inspection.show.showing": ("show",),
    "inspection.suggest.suggesting": ("suggest",),
    "io.corpus": ("TokenWindows", "split_tail"),
    "io.download": ("load_text",),
    "loading": ("BatchSampler", "Lengths", "Loader", "build_loader", "build_sampler", "measure"),
    "recipe.json_schema": ("recipe_schema",),
}

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "BatchSampler",
    "Collator",
    "Cut",
    "DataFile",
    "Kind",
    "Lengths",
    "Loader",
    "Recipe",
    "RecipeError",
    "SampleError",
    "TokenWindows",
    "VarlenError",
    "block_mask",
    "build_collator",
    "build_loader",
    "build_sampler",
    "check",
    "load_recipe",
    "load_text",
    "measure",
    "recipe_schema",
    "register_kind",
    "register_policy",
    "show",
    "split_tail",
    "suggest",
]


def __getattr__(name: str) -> Any:
    if name in ("integrations", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _LATER.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "integrations", "testing"]
