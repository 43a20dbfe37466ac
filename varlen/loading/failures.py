"""A data set's own exception: noting where it happened, and bringing it out of a worker unchanged."""

from __future__ import annotations

import os
import pickle
import traceback
from contextlib import suppress


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`. Python 3.10 lacks it and prints no notes, so there the note is also its cause."""
    if hasattr(error, "add_note"):
        error.add_note(note)
        return
    vars(error).setdefault("__notes__", []).append(note)
    cause = _Context(note)
    cause.__cause__ = error.__cause__ or error.__context__
    error.__cause__ = cause


class _Context(Exception):
    """Text that is printed above an exception's own traceback."""


class WorkerFailure:
    """An exception on its way out of a worker. torch would send only its type and text, and lose its attributes."""

    def __init__(self, error: Exception) -> None:
        self._traceback = f"in worker process {os.getpid()}:\n{''.join(traceback.format_exception(error))}"
        self._summary = "".join(traceback.format_exception_only(error)).strip()
        self._notes = getattr(error, "__notes__", [])
        self._pickled = None
        # Pickle calls an exception's `__init__` with its `args`, which fails where it takes others than it passes on.
        for form in error, (type(error), error.args, vars(error)):
            with suppress(Exception):
                if not self._pickled and _unpickled(pickled := pickle.dumps(form)).args == error.args:
                    self._pickled = pickled

    def exception(self) -> BaseException:
        """The same exception, with the worker's traceback as its cause. A `RuntimeError` if it cannot be pickled."""
        error = _unpickled(self._pickled) if self._pickled else RuntimeError(self._summary)
        if self._notes:
            vars(error)["__notes__"] = self._notes
        error.__cause__ = _Context(self._traceback)
        return error


def _unpickled(data: bytes) -> Exception:
    if isinstance(form := pickle.loads(data), Exception):
        return form
    kind, args, attributes = form
    error = kind.__new__(kind)
    error.args, error.__dict__ = args, attributes
    return error
