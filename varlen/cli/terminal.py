"""Printing through rich, with every string taken as plain text."""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from varlen._util.extras import require
from varlen.inspection.visible import visible

if TYPE_CHECKING:
    from rich.text import Text

    from varlen.inspection.data import Progress

_CELLS = {int: "{:,}", float: "{:.1%}", type(None): ""}


def _rich(module: str) -> ModuleType:
    return require(f"rich.{module}", "cli", "Printing tables")


class Terminal:
    """`prefix` opens every line: `# ` keeps a report out of the way of the YAML that follows it."""

    def __init__(self, prefix: str = "") -> None:
        width = None if sys.stdout.isatty() else 200
        self._console = _rich("console").Console(markup=False, emoji=False, highlight=False, width=width)
        self._prefix = prefix

    def _text(self, text: object, style: str = "") -> Text:
        return _rich("text").Text(visible(text), style)

    def _print(self, thing: object, soft_wrap: bool = False) -> None:
        with self._console.capture() as captured:
            self._console.print(thing, soft_wrap=soft_wrap)
        for line in captured.get().split("\n")[:-1]:
            print((self._prefix + line).rstrip())

    def say(self, text: object = "", style: str = "") -> None:
        self._print(self._text(text, style), soft_wrap=True)

    def passage(self, pieces: Iterable[tuple[str, str]]) -> None:
        """Running text from pieces of a text and a style each. Its line breaks are kept."""
        passage = _rich("text").Text()
        for text, style in pieces:
            passage.append("\n".join(map(visible, text.split("\n"))), style)
        self._print(passage, soft_wrap=True)

    def table(
        self, header: Iterable[str], rows: Sequence[Iterable[object]], align: str, styles: Sequence[str] = ()
    ) -> None:
        """`align` has `<` or `>` for each column; `styles` has one for each row. A float is a share."""
        names = list(header)
        table = _rich("table").Table(box=None, padding=(0, 0, 0, 2), row_styles=styles, show_header=bool(names))
        for name, side in itertools.zip_longest(names, align, fillvalue=""):
            table.add_column(self._text(name), justify="left" if side == "<" else "right", overflow="fold")
        for row in rows:
            table.add_row(*(self._text(_CELLS.get(type(each), "{}").format(each)) for each in row))
        if rows:
            self._print(table)


@contextlib.contextmanager
def working(title: str | None) -> Iterator[Progress | None]:
    """A progress bar, on a terminal and with a title. Whatever a user's data set prints goes to stderr meanwhile."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"varlen: {visible(message)}", file=sys.stderr)
        if title is None or not sys.stderr.isatty():
            yield None
            return
        with _rich("progress").Progress(console=_rich("console").Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
