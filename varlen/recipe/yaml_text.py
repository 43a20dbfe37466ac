"""YAML text to plain data: no tags, no duplicate keys, bounded size, and literal text left as it is spelt."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from varlen._util import limits
from varlen.errors import RecipeError

KeyPath = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,40}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|nan)", re.IGNORECASE)


class Quoted(str):
    """A quoted "???", which is text and not OmegaConf's mark of a missing value."""


def is_literal(path: KeyPath) -> bool:
    """Whether the value here is a template, an alphabet or a class name: text that nothing interprets."""
    if len(path) < 4 or path[0] != "fields":
        return False
    return path[-1] in ("template", "alphabet") or path[-2] == "classes"


def read_file(path: Path) -> object:
    """The data in a recipe file, which is UTF-8, or UTF-16 or UTF-32 as Windows tools save it."""
    try:
        with path.open("rb") as file:
            raw = file.read(limits.RECIPE_BYTES.value + 1)
    except OSError as error:
        raise RecipeError(f"{path}: cannot be read ({error.strerror}); give a recipe file's path") from None
    if len(raw) > limits.RECIPE_BYTES.value:
        raise RecipeError(limits.RECIPE_BYTES.refusal(f"{path}: the recipe"))
    try:
        return read_text(raw.decode(json.detect_encoding(raw)), str(path))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"{path}, line {line}: the encoding is unknown; save the file as UTF-8") from None


def read_text(text: str, origin: str, path: KeyPath = ()) -> object:
    """The data in YAML `text`, which stands at `path` of a recipe. `origin` names it in errors."""
    try:
        return _DataBuilder(yaml.parse(text, Loader=yaml.SafeLoader), origin).document(path)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        for number, earlier in enumerate(text.split("\n")[:line], 1):
            if re.match(r"[ \xa0]*(\xa0|[\w.-]+:\xa0)", earlier):
                raise RecipeError(
                    f"{origin}, line {number}: YAML takes no no-break space here; type a plain one"
                ) from None
        if "'\\t'" in str(error.problem):
            raise RecipeError(f"{origin}, line {line}: YAML takes no tab here; use spaces") from None
        raise RecipeError(
            f"{origin}, line {line}: not valid YAML ({error.problem}). "
            "Check the indentation, and quote text that holds any of : # { } [ ]"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RecipeError(
            f"{origin}, line {line}: holds a control character; remove it, and save the file as UTF-8"
        ) from None
    except RecipeError:
        raise
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF" that is no character
        raise RecipeError(f"{origin}: not valid YAML ({error}); check its backslash escapes") from None


def _scalar(text: str) -> object:
    """A plain scalar. Unlike YAML 1.1, 010 is ten, 1e-3 is a number, and 1:30 and dates are text."""
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text.replace(".", "") if text[-1].isalpha() else text)
    return text


class _DataBuilder:
    """Builds data from the parser's events. An alias is shared, not copied, so a bomb costs nothing here."""

    def __init__(self, events: Iterator[yaml.Event], origin: str) -> None:
        self._events = events
        self._origin = origin
        self._anchors: dict[str, object] = {}

    def document(self, path: KeyPath) -> object:
        documents = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                documents.append(self._node(event, path))
                if documents[-1] is None:
                    documents.pop()
                elif len(documents) > 1:
                    raise self._error(event, "a second YAML document starts here; keep one recipe in a file")
        return documents[0] if documents else None

    def _error(self, event: yaml.Event, message: str) -> RecipeError:
        return RecipeError(f"{self._origin}, line {event.start_mark.line + 1 if event.start_mark else 1}: {message}")

    def _node(self, event: yaml.Event, path: KeyPath) -> object:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} has no finished anchor above it")
            return self._anchors[str(event.anchor)]
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag is not None:
            raise self._error(event, f"the YAML tag {event.tag} is refused: a recipe is data. Remove it")
        if len(path) > limits.RECIPE_DEPTH.value:
            raise self._error(event, limits.RECIPE_DEPTH.refusal("the nesting"))
        value: object
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        elif not isinstance(event, yaml.ScalarEvent):
            value = [self._node(item, (*path, at)) for at, item in enumerate(self._children())]
        elif event.style is None and event.value in _NULLS and path[-2:-1] != ("classes",):
            value = None
        elif event.style and event.value == "???":
            value = Quoted(event.value)
        else:
            value = event.value if event.style or is_literal(path) else _scalar(event.value)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: KeyPath) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        for key in self._children():
            if not isinstance(key, yaml.ScalarEvent) or key.tag is not None:
                raise self._error(key, "a key must be plain text; quote text that holds braces or brackets")
            if key.value in own:
                raise self._error(key, f"duplicate key {key.value!r}; keep one of the two")
            if key.value != "<<" or key.style:
                own[key.value] = self._node(next(self._events), (*path, key.value))
                continue
            bases = self._node(next(self._events), (*path, "<<"))
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise self._error(key, "<< merges mappings only")
                merged = {**base, **merged}
        return {**merged, **own}
