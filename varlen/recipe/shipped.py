"""The recipes that come with varlen."""

from __future__ import annotations

from pathlib import Path

from varlen.errors import RecipeError, nearest

_PACKAGE = Path(__file__).resolve().parents[1]


def _folder() -> Path:
    """A wheel holds the recipes inside the package, a checkout beside it."""
    return _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.yaml"))


def shipped_text(name: str) -> str:
    names = shipped_names()
    if name not in names:
        raise RecipeError(
            f"{name!r} is neither a recipe file nor a shipped recipe.{nearest(name, names)} "
            f"Give a YAML file's path, or one of: {', '.join(names)}"
        )
    return (_folder() / f"{name}.yaml").read_text(encoding="utf-8")
