"""Where the tokens and the documents of a token file lie. It is read in chunks, so memory grows only with documents.

Megatron's `.idx`, little-endian: a header; each sequence's length (int32); each one's byte offset in the `.bin`
(int64); and each document's first sequence (int64), with the number of sequences at the end. llm.c's `.bin` opens with
256 int32: a magic number, a version and the number of tokens.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from varlen.errors import DataError
from varlen.io.files import File
from varlen.io.tokens.table import TokenFile, TokenTable

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype's code, sequences, documents + 1
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"), 1))
_LLMC_HEADER = struct.Struct("<3i1012s")
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_CHUNK = 1 << 18  # numbers that are read at a time


def read_tokens(file: File, dtype: np.dtype | None, separator: int | None) -> TokenTable:
    """The documents of one token file. Megatron's may be named by its index or its tokens."""
    path, index, suffix = file.path, file.path.with_suffix(".idx"), file.path.suffix.lower()
    if suffix == ".gz":
        raise DataError("a token file is mapped, so it cannot be gzipped. Unpack it")
    if suffix != ".npy" and index.exists():
        if separator is not None:
            raise DataError(f"separator= (--separator) is for a file without an index, and this has {index.name}")
        offset, (found, bounds) = 0, _megatron(index)
        file = File(os.path.splitext(file.name)[0] + ".bin")
    else:
        with path.open("rb") as opened:
            offset, found, count = _npy(path) if suffix == ".npy" else _bin(opened, dtype)
            _check_size(path, offset + count * found.itemsize, f"its header promises {count:,} tokens")
            opened.seek(offset)
            bounds = _separated(opened, found, count, separator)
    if dtype is not None and dtype != found:
        raise DataError(f"dtype= (--dtype) is {dtype}, but the file says that it holds {found}. Leave it out")
    return TokenTable([TokenFile(file, offset, found, bounds[-1])], bounds)


def _check_size(path: Path, promised: int, promise: str) -> None:
    if (size := path.stat().st_size) != promised:
        fault = "is truncated" if size < promised else "is too long"
        raise DataError(f"{path.name} {fault}: it has {size:,} bytes, and {promise}, or {promised:,}. Copy it again")


def _chunks(file: IO[bytes], dtype: np.dtype | str, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """The next `count` numbers in parts, each with the place of its first."""
    for first in range(0, count, _CHUNK):
        yield first, np.fromfile(file, dtype, min(_CHUNK, count - first))


def _megatron(index: Path) -> tuple[np.dtype, np.ndarray]:
    """The dtype of the tokens, and the bounds of the documents."""
    with index.open("rb") as file:
        magic, version, code, sequences, documents = _INDEX_HEADER.unpack(
            file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\xff")
        )
        if magic != _INDEX_MAGIC or version != 1 or code not in _INDEX_DTYPES:
            raise DataError(
                f"{index.name} is not a Megatron index of version 1 (it has the magic number {magic!r}, version "
                f"{version} and dtype code {code}). Copy it again, or move it away to read a bare .bin with dtype="
            )
        size = _INDEX_HEADER.size + 12 * sequences + 8 * documents
        if index.stat().st_size != size + sequences:  # a multimodal index has a byte more for each sequence
            _check_size(index, size, f"its header promises {sequences:,} sequences")
        dtype, starts = np.dtype(_INDEX_DTYPES[code]), np.zeros(sequences + 1, np.int64)
        is_sound = True
        for first, lengths in _chunks(file, "<i4", sequences):
            is_sound &= lengths.min() >= 0
            starts[first + 1 :][: len(lengths)] = np.cumsum(lengths, dtype=np.int64) + starts[first]
        for first, offsets in _chunks(file, "<i8", sequences):
            is_sound &= np.array_equal(offsets, starts[first:][: len(offsets)] * dtype.itemsize)
        bounds = _document_bounds(file, starts, documents) if is_sound else None
    if bounds is None:
        raise DataError(f"{index.name} is damaged: its lengths, offsets and documents do not agree. Copy it again")
    tokens = index.with_suffix(".bin")
    if not tokens.is_file():
        raise DataError(f"{tokens.name}, which holds the tokens of this index, is not beside it. Copy it there")
    if (size := tokens.stat().st_size) != starts[-1] * dtype.itemsize:
        raise DataError(
            f"{tokens.name} has {size:,} bytes, and {index.name} describes {starts[-1] * dtype.itemsize:,}: the .bin "
            "is truncated, or the index belongs to another file. Copy both again"
        )
    return dtype, bounds


def _document_bounds(file: IO[bytes], starts: np.ndarray, count: int) -> np.ndarray | None:
    """From the sequences' `starts`, and the `count` first sequences that follow in the file. None if those are bad."""
    here, sequences = file.tell(), len(starts) - 1
    # The usual file has one sequence for each document. So has one whose writer never ended a document.
    same = (np.array_equal(own, np.arange(first, first + len(own))) for first, own in _chunks(file, "<i8", count))
    if count in (1, len(starts)) and all(same):
        return starts
    file.seek(here)
    firsts = np.fromfile(file, "<i8", count)
    if not count or firsts[0] != 0 or firsts[-1] > sequences or (firsts[1:] < firsts[:-1]).any():
        return None
    return starts[firsts if firsts[-1] == sequences else np.append(firsts, sequences)]


def _npy(path: Path) -> tuple[int, np.dtype, int]:
    """The offset, dtype and number of the tokens."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy lets the errors of Python's parser through
        raise DataError(f"this is not a .npy file, or is truncated ({error}). Copy it again") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(
            f"it holds {array.dtype} of shape {array.shape}, and a token file holds integers on one axis. Pass rows "
            "of an array as np.load(path, mmap_mode='r'), and list media files in a manifest"
        )
    return array.offset, array.dtype, len(array)


def _bin(file: IO[bytes], dtype: np.dtype | None) -> tuple[int, np.dtype, int]:
    """The offset, dtype and number of the tokens."""
    magic, _, count, rest = _LLMC_HEADER.unpack(file.read(_LLMC_HEADER.size).ljust(_LLMC_HEADER.size, b"\xff"))
    if magic in _LLMC_DTYPES:
        return _LLMC_HEADER.size, np.dtype(_LLMC_DTYPES[magic]), count
    if magic > 1 << 20 and count > 0 and not any(rest):
        raise DataError(
            f"it has a header like llm.c's, with the unknown magic number {magic}. Token shards have "
            f"{' or '.join(map(str, _LLMC_DTYPES))}; leave other files out"
        )
    if dtype is None:
        raise DataError(
            f"it has no .idx beside it, and no header (its first four bytes, {magic}, are not llm.c's magic number). "
            "For bare tokens, pass their type, such as dtype='uint16' (--dtype uint16) for nanoGPT's files"
        )
    count, left = divmod(file.seek(0, 2), dtype.itemsize)
    if left:
        raise DataError(
            f"its {file.tell():,} bytes are no whole number of {dtype} tokens: the file is truncated, or dtype= "
            "(--dtype) is not the type that it was written with"
        )
    return 0, dtype, count


def _separated(file: IO[bytes], dtype: np.dtype, count: int, separator: int | None) -> np.ndarray:
    """The bounds of documents that each end with the separator. Tokens behind the last are a document too."""
    ends = [np.zeros(1, np.int64)]
    if separator is not None:
        if separator > np.iinfo(dtype).max:
            raise DataError(f"separator= (--separator) is {separator}, which {dtype} cannot hold. Check it and dtype=")
        ends += [np.flatnonzero(ids == separator) + (first + 1) for first, ids in _chunks(file, dtype, count)]
    bounds = np.concatenate([*ends, [count]])
    return bounds[:-1] if bounds[-2] == count else bounds
