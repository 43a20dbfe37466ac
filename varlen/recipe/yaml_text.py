"""YAML text to plain data: no tags, no duplicate keys, and every scalar still spelt as it was written."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from varlen._util import limits
from varlen.errors import RecipeError

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,40}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|nan)", re.IGNORECASE)


class Unquoted(str):
    """A scalar without quotes. Its place in the recipe decides whether it is text, or what it spells."""

    @property
    def is_null(self) -> bool:
        return self in ("", "~", "null", "Null", "NULL")

    @property
    def meaning(self) -> object:
        """Unlike in YAML 1.1, 010 is ten, 1e-3 is a number, and 1:30 and dates are text."""
        if _INTEGER.fullmatch(self):
            return int(self.replace("_", ""))
        if _FLOAT.fullmatch(self):
            return float(self.replace(".", "") if self[-1].isalpha() else self)
        return _WORDS.get(self.lower(), self)


class _Loader(yaml.SafeLoader):
    def _scalar(self, node: yaml.ScalarNode) -> str:
        return self.construct_scalar(node) if node.style else Unquoted(self.construct_scalar(node))

    def _refuse_tag(self, node: yaml.Node) -> None:
        raise yaml.MarkedYAMLError(None, None, f"the YAML tag {node.tag} is not allowed in a recipe", node.start_mark)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"duplicate key {key.value!r}" if isinstance(key.value, str) else "a key must be plain text"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())  # merges cannot pile up

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        "tag:yaml.org,2002:str": _scalar,
        "tag:yaml.org,2002:merge": _scalar,
        "tag:yaml.org,2002:seq": yaml.SafeLoader.construct_sequence,
        "tag:yaml.org,2002:map": yaml.SafeLoader.construct_mapping,
        None: _refuse_tag,
    }


def read_file(path: Path) -> object:
    """The data in a recipe file, which is UTF-8, or UTF-16 or UTF-32 as Windows tools save it."""
    try:
        with path.open("rb") as file:
            raw = file.read(limits.RECIPE_BYTES.value + 1)
    except OSError as error:
        raise RecipeError(f"{path}: cannot be read ({error.strerror}). Give the path of a recipe file") from None
    if len(raw) > limits.RECIPE_BYTES.value:
        raise RecipeError(limits.RECIPE_BYTES.refusal(f"{path}: the recipe"))
    try:
        return read_text(raw.decode(json.detect_encoding(raw)), str(path))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"{path}, line {line}: the encoding is unknown. Save the file as UTF-8") from None


def read_text(text: str, origin: str) -> object:
    """The data in YAML `text`, whose scalars are `str` or `Unquoted`. `origin` names it in errors."""
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each != "" or type(each) is str]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        raise RecipeError(
            f"{origin}, line {line}: not valid YAML: {error.problem}. Indent with plain spaces (no tab or no-break "
            "space), write each key once, and quote text that holds any of : # { } [ ] ! *"
        ) from None
    except RecursionError:
        raise RecipeError(limits.RECIPE_DEPTH.refusal(f"{origin}: the nesting")) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # a control character, or an escape that is none
        raise RecipeError(f"{origin}: not valid YAML: {error}. Remove that character or backslash escape") from None
    if len(documents) > 1:
        raise RecipeError(f"{origin}: it has a second YAML document after a line of ---. Keep one recipe in a file")
    return documents[0] if documents else None
