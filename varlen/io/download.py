"""A text corpus from the nearest place that has it."""

from __future__ import annotations

import os
import urllib.request
import warnings
from collections.abc import Mapping
from functools import partial
from multiprocessing import TimeoutError as NotInTime
from multiprocessing.pool import ThreadPool
from pathlib import Path

from varlen._util.extras import require
from varlen._util.files import write_atomically
from varlen.errors import VarlenError, brief, nearest

Dataset = str | os.PathLike | Mapping[str, object]


def load_text(
    cache: str | os.PathLike,
    *,
    dataset: Dataset | None = None,
    column: str = "text",
    url: str | None = None,
    timeout: float = 60.0,
) -> str:
    """A corpus from the UTF-8 file `cache`, else from a Hugging Face data set, else from a URL.

    What is fetched is saved to `cache` in one step, so the file is whole or absent.

    >>> _ = Path("corpus.txt").write_text("To be, or not to be")
    >>> load_text("corpus.txt")
    'To be, or not to be'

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
    path = Path(cache).expanduser()
    try:
        if path.exists() and (text := path.read_bytes().decode("utf-8-sig")):
            return text
    except (OSError, UnicodeError) as error:
        raise VarlenError(f"{str(path)!r} cannot be read as text ({error}). Save it as UTF-8") from error
    failures = [f"cache {str(path)!r}: {'it is empty' if path.exists() else 'there is no such file'}"]
    sources = [("dataset", partial(_from_dataset, dataset, column))] if dataset else []
    sources += [(f"url {brief(url, 200)}", partial(_from_url, url, timeout))] if url else []
    for source, fetch in sources:
        try:
            with ThreadPool(1) as pool:  # its thread can be left behind: `datasets` takes no time-out
                text = pool.apply_async(fetch).get(timeout)
            if text.strip():
                break
            failures.append(f"{source}: it holds no text")
        except NotInTime:
            failures.append(f"{source}: timed out after {timeout:g} seconds. Raise timeout for a large corpus")
        except Exception as error:  # whatever stops one source, the next is tried
            failures.append(f"{source}: {type(error).__name__}: {error}")
    else:
        causes = "".join(f"\n  {failure}" for failure in failures)
        raise VarlenError(f"no source gave the corpus. Save it as the cache file, or fix dataset= or url=:{causes}")
    try:
        with write_atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        warnings.warn(f"{str(path)!r} could not be saved, so the corpus will be fetched again ({error})", stacklevel=2)
    return text


def _from_dataset(dataset: Dataset, column: str) -> str:
    datasets = require("datasets", "text", "A Hugging Face data set")
    arguments = dataset if isinstance(dataset, Mapping) else {"path": os.fspath(dataset)}
    lines = []
    for row in datasets.load_dataset(**{"split": "train", **arguments}):
        if column not in row:
            raise VarlenError(f"it has no column {column!r}, only {list(row)}.{nearest(column, row)}")
        lines.append(row[column])
    return "\n".join(lines)


def _from_url(url: str, timeout: float) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise VarlenError("it does not start with http:// or https://")
    with urllib.request.urlopen(url, timeout=timeout) as response:
        if response.headers.get_content_type() == "text/html":
            raise VarlenError("it is a web page, not a text file: use the address of the raw file")
        return response.read().decode(response.headers.get_content_charset("utf-8")).removeprefix("\ufeff")
