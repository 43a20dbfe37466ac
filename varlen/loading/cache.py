"""The length cache: a zip of plain arrays and a JSON header. Nothing in it is ever unpickled."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
import warnings
from pathlib import Path

import numpy as np

from varlen.errors import REASONS
from varlen.loading.lengths import Lengths

CACHE_VERSION = 1


def read(path: Path, key: str, size: int) -> Lengths | None:
    """The cached lengths of `size` samples, if the file is whole and was written under `key`."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["version"] != CACHE_VERSION:
                return discard(path, f"has version {header['version']}, not {CACHE_VERSION}")
            if header["key"] != key or header["samples"] != size:
                return discard(path, "was made for another recipe or data set")
            table, codes = arrays["lengths"], arrays["reasons"]
        by_field = dict(zip(header["fields"], table, strict=True))
        if table.shape[1:] != (size,) or codes.shape != (size,) or codes.dtype != np.uint8:
            raise ValueError("its arrays do not match its header")
        if table.min(initial=0) < 0 or codes.max(initial=0) >= len(REASONS):
            raise ValueError("it holds values out of range")
        return Lengths(by_field, codes, header["made_for"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own for a damaged file
        return discard(path, f"cannot be read ({type(error).__name__})")


def write(path: Path, key: str, lengths: Lengths) -> None:
    """Replace the file in one step, or warn and leave everything as it was."""
    header = {
        "version": CACHE_VERSION,
        "key": key,
        "samples": len(lengths),
        "fields": lengths.fields,
        "made_for": lengths._made_for,
    }
    table = np.array([lengths[name] for name in lengths.fields], dtype="<i4")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            np.savez(
                file,
                header=np.frombuffer(json.dumps(header).encode(), dtype=np.uint8),
                lengths=table.reshape(len(lengths.fields), len(lengths)),
                reasons=lengths._codes,
            )
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        warnings.warn(
            f"the length cache {path} cannot be written ({error.strerror or error}), so the next run will "
            "measure again. Free some space, or pass a cache path that can be written",
            stacklevel=2,
        )
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def discard(path: Path, fault: str) -> Lengths | None:
    """Say why a cache is not used."""
    warnings.warn(f"the length cache {path} {fault}; measuring again", stacklevel=2)
    return None
