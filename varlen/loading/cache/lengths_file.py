"""The length cache: an `.npz` file of plain arrays and a JSON header, and when it can be believed.

The header has a key made of the recipe's digests, digests of the data, and the names of the token files beside it.
"""

from __future__ import annotations

import contextlib
import json
import os
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from varlen._util.files import write_atomically
from varlen.errors import REASONS, NotWrittenWarning, VarlenError
from varlen.loading import digests
from varlen.loading.cache.token_files import TokenFile
from varlen.loading.cache.tokens import TokenStore
from varlen.loading.lengths import Lengths
from varlen.loading.measurer import Measurer
from varlen.loading.migrations.caches import earlier_names, upgrade_header
from varlen.loading.ranks import Ranks

VERSION = 3
_PROBES = 64  # the most samples, besides rejected ones, that are measured again to see whether a cache fits the data
# The reasons that follow from a sample's length alone. Any other may be a passing fault, such as a missing file.
_BY_LENGTH = [REASONS.index(reason) for reason in ("too_long", "too_short", "no_targets", "ctc")]
_STALE = {
    "version": f"has a version that this varlen, which reads up to {VERSION}, does not know",
    "key": "was made for another recipe or data set",
    "samples": "was made for another recipe or data set",
    "contents": "was made from other values than the data set has now",
    "files": "was made before some of the samples' files changed in size or time",
}


def measure_with_cache(measurer: Measurer, ranks: Ranks, cache: str | os.PathLike[str]) -> Lengths:
    path = found = Path(cache).expanduser().absolute()
    is_folder = os.path.isdir(path) or os.fspath(cache).endswith(("/", os.sep))
    if not is_folder:
        if measurer.name:  # each data set of a mix has a file of its own
            path = found = path.with_stem(f"{path.stem}-{digests.of_json(measurer.name)[:8]}")
        _refuse_foreign(path)
    pipeline, reader, size = measurer.pipeline, measurer.reader, measurer.size
    has_files = any(field.path_keys for field in pipeline.recipe.fields.values())
    contents, files = measurer.digest_contents(values=not reader.tells_changes, files=has_files)
    key = f"{digests.of_lengths(pipeline)}-{reader.fingerprint}"
    header = {"version": VERSION, "key": key, "samples": size, "contents": contents, "files": files}
    stem = f"{size}-{digests.of_json([key, measurer.name, contents, VERSION])}"
    if is_folder:
        path = found = path / f"lengths-{stem}.npz"
        if not path.exists() and any(path.parent.glob(f"lengths-{size}-*.npz")):
            found = next(filter(os.path.exists, map(path.with_name, earlier_names(measurer, key))), path)

    if is_replaced := os.path.exists(found):
        if isinstance(cached := _read(found, header, measurer), Lengths):
            return cached
        if cached:
            warnings.warn(f"the length cache {found} {cached}; measuring again", stacklevel=2)
    lengths, is_complete = measurer.measure_all(ranks, path.with_name(f"tokens-{stem}") if is_folder else None)
    if is_complete or not is_folder:  # else the next run tries to write the tokens again
        token_files = lengths._tokens.files if lengths._tokens and is_folder else ()
        # A rank on another machine may have written its tokens into a folder of its own.
        names = [file.name for file in token_files if os.path.exists(file.path)]
        _write(path, {**header, "fields": lengths.fields, "token_files": names}, lengths)
        # Another number of ranks wrote the same tokens under other names.
        for earlier in path.parent.glob(f"tokens-{stem}-*") if is_replaced and is_folder else ():
            if earlier.name not in names:
                with contextlib.suppress(OSError):
                    earlier.unlink()
    return lengths


def _refuse_foreign(path: Path) -> None:
    """Raise an error if there is a file at `path` that is not a length cache, whole or damaged."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(40)  # a zip file opens with a signature, and has the name of its first member at byte 30
        is_ours = b"PK\3\4".startswith(start[:4]) and b"header.npy".startswith(start[30:])
        with contextlib.suppress(ValueError, NotImplementedError, zipfile.BadZipFile):  # it is cut short
            is_ours = is_ours and {"lengths.npy", "reasons.npy"} <= set(zipfile.ZipFile(file).namelist())
        if not is_ours:
            raise VarlenError(
                f"cache: {path} exists and is not a varlen cache, so it is left alone. Pass another path, or delete it"
            )


def _read(path: Path, expected: dict[str, Any], measurer: Measurer) -> Lengths | str | None:
    """The cached lengths, or why they cannot be used. None for those of an earlier release that cannot be checked."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        header = json.loads(arrays.pop("header").tobytes())
        lengths = Lengths(tuple(header["fields"]), arrays)
        if arrays["lengths"].shape != (len(lengths.fields), header["samples"]) or len(lengths) != header["samples"]:
            raise ValueError("its arrays do not match its header")
        names = [Path(name).name for name in header.get("token_files", ())]
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own for a damaged file
        return f"cannot be read ({type(error).__name__})"
    if header.get("version") in (1, 2) and not (header := upgrade_header(header, expected, measurer)):
        return None
    for name, fault in _STALE.items():
        if header.get(name) != expected[name]:
            return fault
    tokens = TokenStore([TokenFile(path.with_name(name), name) for name in names], measurer.token_fields)
    if len(tokens.index.files) < len(names):
        return "has a token file that is missing or damaged"
    # No epoch reads the rejected samples, so nothing else would notice a change. A transform may call changed code.
    doubtful = np.flatnonzero(~np.isin(lengths._codes, [0] if measurer.pipeline.transforms else [0, *_BY_LENGTH]))
    for chunk in measurer.measure_some(_PROBES, doubtful.tolist()):
        if not lengths._agrees_at(chunk.indices, chunk.lengths):
            return "holds other lengths than the data set has now"
        if not tokens.agrees_with(chunk.records):
            return "holds other tokens than the data set has now"
    return replace(lengths, _tokens=tokens) if names else lengths


def _write(path: Path, header: dict[str, Any], lengths: Lengths) -> None:
    """Replace the file in one step, or warn and leave everything as it was."""
    try:
        with write_atomically(path) as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **lengths._arrays)  # type: ignore[arg-type]
    except OSError as error:
        warnings.warn(
            f"the length cache {path} cannot be written ({error.strerror or error}), so the next run will "
            "measure again. Free some space, or pass a cache path that can be written",
            NotWrittenWarning,
            stacklevel=2,
        )
