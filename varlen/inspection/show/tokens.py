"""Tokens drawn in a band."""

from __future__ import annotations

import itertools
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from varlen.inspection.show.samples import SampleView
from varlen.inspection.show.style import BAND_HEIGHT, BAND_INCHES, INK, LEARNED, REAL, band_image, plotting

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_tokens(axes: Axes, view: SampleView, width: int) -> None:
    """Each token in its cell where they fit, and else the opening of each stretch between cuts and colours."""
    learned = [int(each is not None) for each in view.targets or [None] * len(view.values)]
    colours = plotting("colors").to_rgba_array([REAL, LEARNED])[learned]
    band_image(axes, colours[None], view.start, view.stop, view.row, interpolation="nearest")
    tokens = [token if has_glyphs(token) else str(id_) for token, id_ in zip(view.tokens or [], view.values)]
    cell = 72 * BAND_INCHES / width  # in points
    if cell >= 7:
        top = view.row - BAND_HEIGHT / 2
        axes.vlines(range(view.start + 1, view.stop), top, top + BAND_HEIGHT, "white", linewidth=0.7)
        for at, token in enumerate(tokens, view.start):
            size, turn, text = _fitted(token, cell)
            axes.text(at + 0.5, view.row, text, ha="center", va="center", fontsize=size, rotation=turn, color=INK)
        return
    edges = {*(at for at, _ in view.gaps()), *(np.flatnonzero(np.diff(learned)) + 1).tolist()}
    for start, stop in itertools.pairwise(sorted({0, len(tokens), *(edges if len(edges) <= 8 else ())})):
        words = (f"{token} " if len(token) > 1 and token.isdigit() else token for token in tokens[start:stop][:400])
        text = _shortened("".join(words).replace("·", "").replace("␣", " "), int((cell * (stop - start) - 8) / 4.6))
        axes.text(view.start + start + 4 / cell, view.row, text, va="center", fontsize=8, color=INK)


def _fitted(token: str, cell: float) -> tuple[float, int, str]:
    """The font size, rotation and text that put a token in a cell: on one line, on two or three, or upright."""
    size = min(9, 1.4 * cell / max(_display_width(token), 1))
    if size >= 6:
        return size, 0, token
    if (room := int(1.4 * cell / 6)) >= 3:
        return 6, 0, "\n".join(textwrap.wrap(_shortened(token, 3 * room), room, break_on_hyphens=False))
    return 6, 90, _shortened(token, 6)


def has_glyphs(text: str) -> bool:
    """Whether an installed font can draw the text. A token that none can is drawn as its id."""
    if text.isascii():
        return True
    manager = plotting("font_manager")
    fonts = [manager.get_font(manager.findfont(name)) for name in plotting().rcParams["font.family"]]
    return all(any(font.get_char_index(ord(symbol)) for font in fonts) for symbol in text)


def _shortened(text: str, room: int) -> str:
    if _display_width(text) <= room:
        return text
    return next((f"{text[:size]}…" for size in range(room, 1, -1) if _display_width(text[:size]) < room), "")


def _display_width(text: str) -> int:
    return sum(1 + (symbol >= "\u2e80") for symbol in text)
