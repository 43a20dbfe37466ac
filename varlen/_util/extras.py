"""Optional packages, imported when they are first used."""

from __future__ import annotations

import importlib
from typing import Any

from varlen.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra provides what `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'Install the {extra} extra, varlen[{extra}]: in a clone, pip install ".[{extra}]"'
        ) from error


def raise_if_import_failed(error: Exception, purpose: str) -> None:
    """A library that lacks a package of its own is no fault of a sample, which `on_error: reject` would drop."""
    if isinstance(error, ImportError):
        raise MissingExtraError(f"{purpose} needs a package that is missing or too old: {error}") from error
