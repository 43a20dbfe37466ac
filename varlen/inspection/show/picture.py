"""A batch as a picture: a panel for each sequence field, a band for each row."""

from __future__ import annotations

import itertools
import os
import textwrap
import warnings
from typing import Any

import numpy as np

from varlen._util.extras import require
from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.inspection.show.strips import Strip
from varlen.inspection.visible import visible
from varlen.recipe.schema import Field, Recipe

_REAL, _LEARNED, _CUT, _PADDING, _HATCH, _INK = "#d3e3f3", "#b5e0b0", "#d1352b", "#f6f6f6", "#c9c9c9", "#222222"
_INCHES = 11.0  # of a band
_HEIGHT = 0.68  # of a band, as a share of its row; the gap above it holds the cuts
_MOST_SLICES = 48
_CHINESE = (
    "CJK",
    "Han Sans",
    "WenQuanYi",
    "PingFang",
    "YaHei",
    "SimHei",
    "Hiragino",
    "Arial Unicode",
    "Droid Sans Fallback",
)


def _plotting(module: str = "") -> Any:
    return require(f"matplotlib.{module}".rstrip("."), "cli", "Drawing a batch")


def draw(recipe: Recipe, batch: Batch, strips: dict[str, list[Strip]], path: str | os.PathLike[str]) -> None:
    if not os.fspath(path).lower().endswith((".png", ".svg", ".pdf", ".jpg")):
        raise VarlenError(f"{os.fspath(path)}: name the picture .png, .svg, .pdf or .jpg")
    if not strips or not batch.size:
        raise VarlenError("there is nothing to draw: the batch is empty, or the recipe has no sequence field")
    installed = {font.name for font in _plotting("font_manager").fontManager.ttflist}
    fonts = ["DejaVu Sans", *sorted(name for name in installed if any(part in name for part in _CHINESE))[:2]]
    style = {"text.parse_math": False, "text.usetex": False, "font.family": fonts, "font.size": 9}
    heights = [(each[-1].row + 1) * 0.5 + 0.6 for each in strips.values()]
    with _plotting().rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in a field's name
        figure = _plotting("figure").Figure(figsize=(_INCHES + 1.3, min(sum(heights) + 0.5, 200)), layout="constrained")
        figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
        panels = figure.subplots(len(strips), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, each) in zip(panels, strips.items()):
            _panel(axes, recipe.fields[name], each, tuple(batch[name].shape))
        _legend(figure, [strip for each in strips.values() for strip in each])
        figure.savefig(path, dpi=130)


def _legend(figure: Any, strips: list[Strip]) -> None:
    patch, line = _plotting("patches").Patch, _plotting("lines").Line2D
    handles = [
        *[patch(facecolor=_REAL, label="token")]
        * any(strip.tokens and not all(strip.targets or [None]) for strip in strips),
        *[patch(facecolor=_LEARNED, label="learned")] * any(strip.targets for strip in strips),
        patch(facecolor=_PADDING, edgecolor=_HATCH, hatch="////", label="padding"),
        line([], [], color=_CUT, marker="|", markersize=11, markeredgewidth=2.5, linestyle="", label="cut"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _panel(axes: Any, field: Field, strips: list[Strip], shape: tuple[int, ...]) -> None:
    width, rows = max(strips[0].width, 1), strips[-1].row + 1
    policy = f"follows {field.follows}" if field.follows else f"{field.length.source}: {field.length.chosen}"
    kind = f"MFCC frames (the first {field.mfcc.n_mfcc} values)" if field.mfcc else field.kind
    if not _has_glyphs("".join({token for strip in strips for token in strip.tokens or ()})):
        policy += "   (ids stand for characters that no installed font has)"
    axes.set_title(visible(f"{field.name}   {list(shape)}   {kind}, {policy}"), loc="left", fontweight="bold")
    for row in range(rows):
        _box(axes, 0, width, row, facecolor=_PADDING, edgecolor=_HATCH, hatch="////", linewidth=0, zorder=0)
    for strip in strips:
        if not len(strip.values):
            axes.text(
                width / 2,
                strip.row,
                "absent" if field.optional else "empty",
                ha="center",
                va="center",
                bbox={"color": _PADDING},
            )
            continue
        if strip.tokens is not None:
            _tokens(axes, strip, width)
        elif strip.values.ndim >= 3 and strip.values.size:
            _slices(axes, strip, width)
        elif strip.values.size:
            _frames(axes, strip, field.mfcc.n_mfcc if field.mfcc else None)
        _box(
            axes, strip.start, strip.stop, strip.row, fill=False, edgecolor=_INK, linewidth=0.5, zorder=3, clip_on=False
        )
        _cuts(axes, strip, width)
    names = [[strip.place for strip in strips if strip.row == row] for row in range(rows)]
    axes.set_yticks(range(rows), [each[0] if len(each) == 1 else f"{len(each)} samples" for each in names])
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlim=(0, width), ylim=(rows - 0.6, -0.7), aspect="auto")
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)


def _box(axes: Any, start: float, stop: float, row: int, **style: Any) -> Any:
    return axes.add_patch(_plotting("patches").Rectangle((start, row - _HEIGHT / 2), stop - start, _HEIGHT, **style))


def _image(axes: Any, pixels: np.ndarray, start: float, stop: float, row: int, **style: Any) -> None:
    extent = (start, stop, row + _HEIGHT / 2, row - _HEIGHT / 2)
    axes.imshow(pixels, extent=extent, aspect="auto", zorder=1, **style)


def _tokens(axes: Any, strip: Strip, width: int) -> None:
    """Each token in its cell where they fit, and else the opening of each stretch between cuts and colours."""
    learned = [int(each is not None) for each in strip.targets or [None] * len(strip.values)]
    colours = _plotting("colors").to_rgba_array([_REAL, _LEARNED])[learned]
    _image(axes, colours[None], strip.start, strip.stop, strip.row, interpolation="nearest")
    tokens = [token if _has_glyphs(token) else str(id_) for token, id_ in zip(strip.tokens or [], strip.values)]
    cell = 72 * _INCHES / width  # in points
    if cell >= 7:
        top = strip.row - _HEIGHT / 2
        axes.vlines(range(strip.start + 1, strip.stop), top, top + _HEIGHT, "white", linewidth=0.7)
        for at, token in enumerate(tokens, strip.start):
            size, turn, text = _fitted(token, cell)
            axes.text(at + 0.5, strip.row, text, ha="center", va="center", fontsize=size, rotation=turn, color=_INK)
        return
    seams = {*(at for at, _ in strip.gaps()), *(np.flatnonzero(np.diff(learned)) + 1).tolist()}
    for start, stop in itertools.pairwise(sorted({0, len(tokens), *(seams if len(seams) <= 8 else ())})):
        words = (f"{token} " if len(token) > 1 and token.isdigit() else token for token in tokens[start:stop][:400])
        text = _shortened("".join(words).replace("·", "").replace("␣", " "), int((cell * (stop - start) - 8) / 4.6))
        axes.text(strip.start + start + 4 / cell, strip.row, text, va="center", fontsize=8, color=_INK)


def _fitted(token: str, cell: float) -> tuple[float, int, str]:
    """The font size, rotation and text that put a token in a cell: on one line, on two or three, or upright."""
    size = min(9, 1.4 * cell / max(_columns(token), 1))
    if size >= 6:
        return size, 0, token
    if (room := int(1.4 * cell / 6)) >= 3:
        return 6, 0, "\n".join(textwrap.wrap(_shortened(token, 3 * room), room, break_on_hyphens=False))
    return 6, 90, _shortened(token, 6)


def _has_glyphs(text: str) -> bool:
    """Whether an installed font can draw the text. A token that none can is drawn as its id."""
    if text.isascii():
        return True
    manager = _plotting("font_manager")
    fonts = [manager.get_font(manager.findfont(name)) for name in _plotting().rcParams["font.family"]]
    return all(any(font.get_char_index(ord(symbol)) for font in fonts) for symbol in text)


def _shortened(text: str, room: int) -> str:
    if _columns(text) <= room:
        return text
    return next((f"{text[:size]}…" for size in range(room, 1, -1) if _columns(text[:size]) < room), "")


def _columns(text: str) -> int:
    return sum(1 + (symbol >= "\u2e80") for symbol in text)


def _frames(axes: Any, strip: Strip, features: int | None) -> None:
    """The first `features` as a heat map, each scaled so that none drowns the rest; a lone one as a curve."""
    values = np.nan_to_num(strip.values.astype(np.float64), posinf=0, neginf=0)
    if values.ndim == 2 and values.shape[1] > 1:
        scaled = ((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)).T[:features]
        style = {"cmap": "viridis", "vmin": -2.5, "vmax": 2.5, "interpolation": "nearest"}
        _image(axes, scaled[::-1], strip.start, strip.stop, strip.row, **style)
        return
    _box(axes, strip.start, strip.stop, strip.row, facecolor="white", zorder=1)
    scaled = values.ravel() / (np.abs(values).max() or 1) * _HEIGHT * 0.45
    axes.plot(np.arange(strip.start, strip.stop) + 0.5, strip.row - scaled, linewidth=0.6, zorder=2)


def _slices(axes: Any, strip: Strip, width: int) -> None:
    """Thumbnails side by side: every slice, or every so many of a deep stack."""
    every = -(-width // _MOST_SLICES)
    planes = strip.values[::every].astype(np.float32)
    planes = np.nan_to_num(planes.reshape(len(planes), -1, *planes.shape[-2:]).mean(axis=1))
    thin = max(planes.shape[1] // 96, 1)
    low, high = np.percentile(planes, [0.5, 99.9])
    _image(
        axes,
        np.hstack(list(planes[:, ::thin, ::thin])),
        strip.start,
        strip.stop,
        strip.row,
        cmap="gray",
        vmin=low,
        vmax=max(high, low + 1e-6),
    )


def _cuts(axes: Any, strip: Strip, width: int) -> None:
    """A bar at each cut with the count of steps that it took; one count for all, where they are many."""
    gaps = strip.gaps()
    many = len(gaps) > 4
    top = strip.row - _HEIGHT / 2
    axes.vlines(
        [strip.start + at for at, _ in gaps],
        top - 0.1,
        top if many else top + _HEIGHT,
        _CUT,
        linewidth=0.8 if many else 2.5,
        zorder=4,
        clip_on=False,
    )
    for at, size in [(0, strip.cut)] if many else gaps:
        x = strip.start + at
        side = "right" if x > 0.95 * width else "left"
        text = f" {size:,} cut{' in between' * many} "
        axes.text(x, top - 0.1 * many, text, ha=side, va="bottom", fontsize=7.5, color=_CUT, fontweight="bold")
