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
        self._pickled = _pickled(error)

    def exception(self) -> BaseException:
        """The same exception, with the worker's traceback as its cause. A `RuntimeError` if it cannot be pickled."""
        error = pickle.loads(self._pickled) if self._pickled else RuntimeError(self._summary)
        if self._notes:
            vars(error)["__notes__"] = self._notes
        error.__cause__ = _Context(self._traceback)
        return error


def _pickled(error: Exception) -> bytes | None:
    for candidate in (error, _WithoutInit(error)):
        with suppress(Exception):
            pickled = pickle.dumps(candidate)
            if pickle.loads(pickled).args == error.args:
                return pickled
    return None


class _WithoutInit:
    """Pickles an exception whose `__init__` takes other arguments than it passes on, which pickle cannot call."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[object, ...]:
        return _new_exception, (type(self._error), self._error.args), vars(self._error)


def _new_exception(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error
