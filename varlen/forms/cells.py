"""What a column is for, one value of it that a recipe does not use, and what is wrong with that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from varlen.collate.field import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.kinds.lookup import Missing
from varlen.recipe.keys import Key
from varlen.recipe.schema import Field

Level = Literal["error", "warning"]


@dataclass(frozen=True, eq=False)
class Role:
    """What a column is for.

    Attributes:
        holds: the types of its values, as `ValueType` names them. `prose` is a string that is not a class name.
        judge: says what goes wrong in one sample if the recipe does not use the column.
        kind: the name under which `check` reports that.
        setting: the dotted key of a field that names such a column, if there is one.
        screen: a quick look at many values. Where it is false, none of them needs to be judged.
        reader: tells a field that fills this role, whatever its column is called.
        many: several columns may fill it at once.
        by_meta: a `meta` field uses it, since it is for the training loop and not for the model.
        always: it is judged even where the recipe reads it, since it may be read in part.
    """

    name: str
    holds: str
    judge: Callable[[Cell], Problem | None] | None = None
    kind: str = "unused_column"
    setting: str = ""
    screen: Callable[[Sequence[Any]], bool] | None = None
    reader: Callable[[CompiledField], bool] | None = None
    many: bool = False
    by_meta: bool = False
    always: bool = False


class Problem(NamedTuple):
    """What goes wrong because a cell is not used. A loader refuses an error; only `check` reports a warning."""

    cell: Cell
    level: Level
    message: str


class Cell(NamedTuple):
    """The value of `column` in the sample `at` of a chunk. `member` is the field whose meaning it may change."""

    column: str
    role: Role
    member: CompiledField
    at: int
    values_of: Callable[[Key], Sequence[Any]]
    pipeline: Pipeline

    @property
    def field(self) -> Field:
        return self.member.field

    @property
    def value(self) -> Any:
        return self.values_of(self.column)[self.at]

    def beside(self, *keys: Key) -> Any:
        """The sample's value in the first of these columns that is neither absent nor empty, else None."""
        return next((value for key in keys if not is_blank(value := self.values_of(key)[self.at])), None)

    def texts_read(self) -> list[Any]:
        """The sample's values that the recipe tokenizes, in the order of the recipe."""
        members = [member for member in self.pipeline.fields.values() if member.kind.tokenized]
        keys = [key for member in members for each in member.field.inputs if each.positional for key in each.keys]
        return [value for key in keys if (value := self.beside(key)) is not None]

    @property
    def setting(self) -> str:
        """The line of a recipe that names this column."""
        key = self.role.setting.removesuffix(".key")
        value = self.column if key == self.role.setting else f"{{key: {self.column}}}"
        return f"fields.{self.field.name}.{key}: {value}"

    def problem(self, cause: str, remedy: str = "", level: Level = "error") -> Problem:
        """`cause` continues "the column 'system' ...". The remedy is by default the role's setting."""
        remedy = remedy or f"Set {self.setting}"
        return Problem(self, level, f"the column {self.column!r} {cause}. {remedy}. {unless_meant(self.column)}")


def unless_meant(column: object) -> str:
    """The end of every message about a column that is not used."""
    return f"To train without it, add ignore_columns: [{column}] to the recipe"


def is_blank(value: object) -> bool:
    """Whether a cell says nothing. Tables and pandas have several spellings for that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, float):
        return value != value
    if isinstance(value, Sized) and getattr(value, "ndim", None) != 0:
        return len(value) == 0
    return value is None or isinstance(value, Missing) or type(value).__name__ == "NAType"


def strings_in(value: object, depth: int = 6) -> Iterator[str]:
    """Every string in a value."""
    if isinstance(value, str):
        yield value
    elif depth and (isinstance(value, list | tuple | Mapping) or getattr(value, "dtype", None) == "O"):
        for item in value.values() if isinstance(value, Mapping) else value:  # type: ignore[attr-defined]
            yield from strings_in(item, depth - 1)


def is_contained(value: object, others: object) -> bool:
    """Whether the texts in `value` also stand in `others`, white space aside. Short ones beside them are roles."""
    texts = sorted(("".join(each.split()) for each in strings_in(value)), key=len)
    whole = "".join("".join(strings_in(others)).split())
    return all(text in whole for text in texts if len(text) > len("assistant") or text is texts[-1])


def speakers(value: Any) -> list[str]:
    """The role of each message in a chat or a single message, in OpenAI's words. Empty for any other value."""
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O"
    messages = [each for each in (value if is_list else [value]) if isinstance(each, Mapping)]
    roles = (str(message.get("role") or message.get("from")).lower() for message in messages)
    return [{"human": "user", "gpt": "assistant", "developer": "system"}.get(role, role) for role in roles]
