"""A text corpus from the nearest place that has it."""

from __future__ import annotations

import json
import os
import threading
import time
import urllib.error
import urllib.request
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from varlen._util.extras import require
from varlen._util.files import write_atomically
from varlen.errors import VarlenError, brief, nearest


def load_text(
    cache: str | os.PathLike,
    *,
    dataset: str | os.PathLike | Mapping[str, object] | None = None,
    column: str = "text",
    url: str | None = None,
    timeout: float = 60.0,
) -> str:
    """A corpus from the file `cache`, else from a Hugging Face data set, else from a URL.

    What is fetched is saved to `cache` in one step, so the file is whole or absent.

    Args:
        cache: the corpus's text file. One that has content is never overwritten.
        dataset: a name or folder, or a dict of arguments, for `datasets.load_dataset`. The split is `train`
            unless the dict names another.
        column: the data set's column, whose rows are joined by newlines.
        url: the `http` or `https` address of a plain text file.
        timeout: the seconds that the data set, and then the URL, may each take in all.

    Raises:
        VarlenError: if no source gives any text. It says why each failed.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0 < timeout < 1e6:
        raise VarlenError(f"timeout is {brief(timeout)}. Give a positive number of seconds, under a million")
    path = Path(cache).expanduser()
    if text := _from_cache(path):
        return text
    failures = [f"cache {str(path)!r}: {'it is empty' if os.path.isfile(path) else 'there is no such file'}"]
    fetchers = {
        "dataset": None if dataset is None else partial(_from_dataset, dataset, column),
        "url": None if url is None else partial(_from_url, url, timeout),
    }
    for (label, fetch), source in zip(fetchers.items(), (dataset, url)):
        if fetch is None:
            failures.append(f"{label}: none was given")
            continue
        try:
            text = _within(timeout, fetch)
        except Exception as error:  # whatever stops one source, the next is tried
            name = source.get("path") if isinstance(source, Mapping) else source  # never a dict's token
            failures.append(f"{label} {brief(str(name), 200)}: {type(error).__name__}: {error}")
        else:
            _save(path, text)
            return text
    causes = "".join(f"\n  {failure}" for failure in failures)
    raise VarlenError(f"no source gave the corpus. Mend one, or save the text as the cache file:{causes}")


def _from_cache(path: Path) -> str:
    try:
        return _decode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, UnicodeError) as error:
        raise VarlenError(
            f"the cache {str(path)!r} cannot be read as text ({error}). Save it as UTF-8, or name another"
        ) from error


def _from_dataset(dataset: str | os.PathLike | Mapping[str, object], column: str) -> str:
    datasets = require("datasets", "text", "A Hugging Face data set")
    arguments = dataset if isinstance(dataset, Mapping) else {"path": os.fspath(dataset)}
    lines: list[str] = []
    for row in datasets.load_dataset(**{"split": "train", **arguments}):
        if column not in row:
            raise VarlenError(f"it has no column {column!r}, only {list(row)}.{nearest(column, row)}")
        if not isinstance(row[column], str):
            raise VarlenError(f"row {len(lines)} has {brief(row[column])} in {column!r}, not text")
        lines.append(row[column])
    return "\n".join(lines)


def _from_url(url: str, timeout: float) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise VarlenError("it does not start with http:// or https://")
    deadline, content = time.monotonic() + timeout, bytearray()
    try:
        response = urllib.request.urlopen(url, timeout=timeout)
    except urllib.error.HTTPError as error:
        error.close()
        raise
    with response:
        while piece := response.read1(1 << 20):
            content += piece
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
        if response.length:
            raise VarlenError(f"the connection closed with {response.length:,} bytes still to come")
        headers = response.headers
    if headers.get_content_type() == "text/html" and b"<html" in content[:1024].lower():
        raise VarlenError("it is a web page, not a text file: use the address of the raw file")
    return _decode(content, headers.get_content_charset())


def _decode(content: bytes | bytearray, charset: str | None = None) -> str:
    """As in a browser, a byte-order mark outranks the `charset` that a server declares."""
    encoding = json.detect_encoding(content)
    return content.decode(charset if charset and encoding == "utf-8" else encoding)


def _within(seconds: float, fetch: Callable[[], str]) -> str:
    """Fetch on a thread that can be left behind: neither a name look-up nor `datasets` takes a time-out."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(fetch())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"timed out after {seconds:g} seconds; raise timeout for a large corpus")
    if not outcome.result().strip():
        raise VarlenError("it holds no text")
    return outcome.result()


def _save(path: Path, text: str) -> None:
    try:
        with write_atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        warnings.warn(f"the corpus was not cached at {str(path)!r} ({error})", stacklevel=3)
