"""Short digests by which a state, a cache or measured lengths recognize what they belong to.

Users have stored them since 0.1, so a digest of the same thing must stay the same. None depends on where a file lies or
on how a batch is presented.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import linecache
import os
import pickle
import string
import types
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from varlen._util.arrays import as_array
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError
from varlen.features.tokenizers import Tokenizer
from varlen.features.tokenizers.huggingface import Backend, Transformers
from varlen.io.arrow import RowBatch
from varlen.io.files import stamp
from varlen.io.paths import resolve
from varlen.kinds.lookup import common_type
from varlen.recipe.schema import Field, Recipe

# A field's keys that say how a batch is presented, and those that name something to load, of which the contents count.
UNREAD = ("outputs", "attention", "out_axis", "pad", "tokenizer", "processor")
_DEPTH = 8  # how far references are followed from a transform
_TOKENIZERS: weakref.WeakKeyDictionary[Tokenizer, str] = weakref.WeakKeyDictionary()


def of_bytes(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def of_arrays(arrays: Iterable[np.ndarray]) -> str:
    """A digest of integer arrays that does not depend on their dtype or byte order."""
    return of_bytes(np.ascontiguousarray(array, dtype="<i4").data for array in arrays)


def of_json(value: object) -> str:
    return of_bytes([json.dumps(value, sort_keys=True, default=str).encode()])


def chosen_keys(section: object, without: Collection[str] = ()) -> dict[str, object]:
    """The keys of a recipe's section that are not at their default, so that a key added later changes no digest.

    The keys that a field's kind declares count as the field's own. Those that loading fills in are no keys.
    """
    assert dataclasses.is_dataclass(section)
    chosen = {}
    for key in dataclasses.fields(section):
        value = getattr(section, key.name)
        if key.name == "options" and dataclasses.is_dataclass(value):
            chosen.update(chosen_keys(value, without))
        elif not key.metadata.get("derived") and key.name not in without and value != key.default:
            chosen[key.name] = _plain(value)
    return chosen


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return chosen_keys(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def of_fields(recipe: Recipe, without: Collection[str] = UNREAD) -> str:
    """Changes with what the recipe says about how samples are read, cut and rejected."""
    return of_json({name: chosen_keys(field, without) for name, field in recipe.fields.items()})


def of_lengths(pipeline: Pipeline) -> str:
    """Changes with whatever can change a sample's lengths or get it rejected."""
    recipe = pipeline.recipe
    # The order of the fields tells which item of a tuple each one reads.
    rules: list[object] = [list(recipe.fields), recipe.on_error, recipe.batching.pack, pipeline.train]
    rules += [recipe.batching.packing] if recipe.batching.concat else []
    return of_json([of_fields(recipe), of_encoders(pipeline), of_transforms(pipeline), rules])


def of_tokens(pipeline: Pipeline) -> str:
    """Changes with whatever can change what is read from a text. Some outputs need more to be read than ids."""
    extras = {name: sorted(field.extras.values()) for name, field in pipeline.recipe.fields.items()}
    return of_json([of_fields(pipeline.recipe), of_encoders(pipeline), extras, sorted(pipeline.transforms)])


def of_encoders(pipeline: Pipeline) -> dict[str, str]:
    """A digest of all that is in each tokenizer and processor, under a name such as `tokenizer for 'ids'`."""
    encoders = {}
    for name, tokenizer in pipeline.tokenizers.items():
        if tokenizer not in _TOKENIZERS:
            _TOKENIZERS[tokenizer] = of_json([behavior_of(tokenizer), tokenizer.bos, _vocabulary(tokenizer)])
        encoders[f"tokenizer for {name!r}"] = _TOKENIZERS[tokenizer]
    for name, member in pipeline.fields.items():
        if (processor := getattr(member.kind, "processor", pipeline.setups[name].processor)) is not None:
            parts = [processor, *(getattr(processor, part, None) for part in ("feature_extractor", "image_processor"))]
            settings = [part.to_json_string() for part in parts if hasattr(part, "to_json_string")]
            template = getattr(processor, "chat_template", None)
            encoders[f"processor for {name!r}"] = of_json([type(processor).__name__, settings, template])
    return encoders


def behavior_of(tokenizer: Tokenizer) -> object:
    """A tokenizer's size, special tokens and ids for a fixed text."""
    try:
        return tokenizer.identity()
    except Exception:  # a small vocabulary with no unknown token, for which `tokenizers` raises a bare Exception
        return [tokenizer.size, tokenizer.head, tokenizer.tail, tokenizer.eos]


def _vocabulary(tokenizer: Tokenizer) -> object:
    """Changes with the tokens, the merges and the normalizer, where they can be seen."""
    if isinstance(tokenizer, Backend):
        backend = tokenizer.backend
        return [hashlib.sha256(backend.to_str().encode()).hexdigest(), backend.encode_special_tokens]
    if isinstance(tokenizer, Transformers):
        return tokenizer.original.get_vocab()
    with contextlib.suppress(Exception):  # a user's tokenizer may refuse these characters in any way
        return tokenizer.encode([f"{string.ascii_letters} {string.digits} The quick, brown fox."])
    return None


def of_transforms(pipeline: Pipeline) -> dict[str, str]:
    """Each changes with a function's source and the values that it is bound to, or with an object's attributes."""
    return {name: of_json(_describe(transform, _DEPTH, set())) for name, transform in pipeline.transforms.items()}


def _describe(value: object, depth: int, seen: set[int]) -> object:
    if value is None or isinstance(value, str | bytes | Number | slice | range | Enum | PurePath | np.dtype):
        return repr(value)
    if isinstance(value, torch.Tensor):
        value = value.detach().flatten().cpu().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return of_bytes([value.tobytes()])
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__qualname__)
    if not depth or id(value) in seen or isinstance(value, type | types.ModuleType):
        return name
    seen.add(id(value))
    inner = [_describe(part, depth - 1, seen) for part in _parts(value)]
    return [name, sorted(inner, key=str) if isinstance(value, set | frozenset) else inner]


def _parts(value: object) -> Iterable[object]:
    """What decides how `value` behaves."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.FunctionType):
        code = value.__code__
        definitions = _definitions("".join(linecache.getlines(code.co_filename, value.__globals__)))
        source = definitions.get((code.co_firstlineno, code.co_name), code.co_names)  # some code has no file
        return source, code.co_consts, value.__defaults__, value.__kwdefaults__, *_captured(value)
    if isinstance(value, Mapping):
        return *value, *value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    return *(getattr(type(value), name, None) for name in ("__call__", "forward")), getattr(value, "__dict__", None)


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[int, str], str]:
    """The functions of a file without their comments and layout, by their first line and their name."""
    found: dict[tuple[int, str], str] = collections.defaultdict(str)
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found[first, getattr(node, "name", "<lambda>")] += ast.unparse(node)
    return found


def _captured(function: types.FunctionType) -> list[object]:
    """The variables that a function reads from outside.

    Lists, dicts and sets are left out: a function's logs and memos live there, and they change as it runs.
    """
    values = [function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__]
    values = [each for each in values if getattr(each, "__module__", function.__module__) == function.__module__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return [each for each in values if not isinstance(each, list | dict | set)]


def given_values(pipeline: Pipeline, samples: Sequence[object]) -> Iterator[tuple[Field, object, Callable[[], Any]]]:
    """Each field with each key that it reads, and what fetches the samples' values for that key."""
    form = common_type(samples)
    for member in pipeline.fields.values():
        for which, each in enumerate(member.reader.inputs):
            for at, key in enumerate(each.keys):
                yield member.field, key, functools.partial(member.reader.given, samples, form, which, at)


def of_contents(pipeline: Pipeline, samples: Sequence[object], values: bool, files: bool) -> tuple[str, str]:
    """Digests of the `values` that can change a plan, and of the `files`' sizes and times. Empty without any."""
    if type(samples) is RowBatch:
        samples = samples.table.undecoded().fetch(samples.indices)
    pickled, stamps, batching = io.BytesIO(), [], pipeline.recipe.batching
    read_whole = {*pipeline.transforms, *batching.distinct, batching.group_by}
    for field, key, fetch in given_values(pipeline, samples):
        if files and key in field.path_keys:
            stamps += [each for value in fetch() for each in _stamps(value, pipeline.setups[field.name].root)]
        if values and (field.dtype or field.name in read_whole):
            try:
                _ValuePickler(pickled, floats=field.name in read_whole).dump(list(fetch()))
            except (pickle.PicklingError, TypeError, AttributeError, ValueError):
                pickled.write(uuid.uuid4().bytes)  # values that cannot be compared count as changed
    return of_bytes([pickled.getbuffer()]) if values else "", of_json(stamps) if stamps else ""


class _ValuePickler(pickle.Pickler):
    """Equal values give equal bytes. Unless `floats`, an array of floats counts only by its shape, and is not read."""

    def __init__(self, file: io.BytesIO, floats: bool) -> None:
        super().__init__(file, 4)
        self.fast, self._floats = True, floats  # `fast` leaves out which of the values are one object

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | torch.Tensor) or value.dtype == object:
            return NotImplemented
        is_read = self._floats or "float" not in str(value.dtype)
        data = (value if isinstance(value, np.ndarray) else as_array(value)).tobytes() if is_read else b""
        return tuple, ((tuple(value.shape), str(value.dtype), of_bytes([data])),)


def _stamps(value: object, root: Path | None) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = value.get("path")
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike | Mapping | list):
        yield from (each for item in value for each in _stamps(item, root))
    elif isinstance(value, str | os.PathLike):
        with contextlib.suppress(SampleError, OSError):  # a missing file counts by having no stamp
            path = resolve(value, root)
            yield from map(stamp, sorted(path.rglob("*")) if path.is_dir() else [path])


def of_beginnings(value: object, floats: bool) -> str:
    """Tells a stream's samples apart by their texts and first whole numbers, and with `floats` their other numbers."""
    return of_bytes(_beginnings(value, "iubf" if floats else "iub"))


def _beginnings(value: object, kinds: str) -> Iterator[bytes]:
    if isinstance(value, str | bytes):
        yield value.encode(errors="replace") if isinstance(value, str) else value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value[:64]:
            yield from _beginnings(item, kinds)
    elif isinstance(value, torch.Tensor):
        yield from _beginnings(value.flatten()[:64].tolist(), kinds)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _beginnings(value.flat[:64].tolist(), kinds)
    elif isinstance(value, int) or (isinstance(value, float) and "f" in kinds):
        yield b"%r," % value
