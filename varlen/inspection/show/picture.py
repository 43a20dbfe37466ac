"""A batch as a picture: a band for each row of each sequence field, and large slices under the bands of a stack.

It needs matplotlib, and so is imported on first use.
"""

from __future__ import annotations

import itertools
import math
import re
import textwrap
import warnings
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from varlen.batch import Batch, layout_of
from varlen.inspection.show.samples import SampleView, SliceView
from varlen.inspection.visible import visible

_REAL, _LEARNED, _CUT, _INK = "#d3e3f3", "#b5e0b0", "#d1352b", "#222222"
_PADDING: dict[str, Any] = {
    "facecolor": "#f6f6f6",
    "edgecolor": "#c9c9c9",
    "hatch": "////",
    "linewidth": 0,
    "zorder": 0,
}
_GREY: dict[str, Any] = {"cmap": "gray", "vmin": 0, "vmax": 1}
_MASK_COLOURS = ("#ffc20a", "#1ec8e6", "#5fd35f", "#c77dff", "#ff8fc7", "#4d7cff")
_BAND_INCHES, _ROW_INCHES, _SLICE_INCHES = 11.0, 0.5, 3.3  # a band's width, a row's height, and a slice's
_BAND_HEIGHT = 0.68  # as a share of its row; the gap above it holds the cuts
_SLICES_ACROSS, _MOST_SLICES = 4, 12
_THUMBNAIL_PIXELS = 96
_MOST_PADDING = 0.15  # on each side of a slice, as a share of it, so that a small slice is still drawn large
_CHINESE_FONT = re.compile("CJK|Han Sans|WenQuanYi|PingFang|YaHei|SimHei|Hiragino|Arial Unicode|Droid Sans Fallback")


def draw(batch: Batch, fields: dict[str, list[SampleView]], path: str) -> None:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *sorted(filter(_CHINESE_FONT.search, installed))[:2]]
    style: Any = {"text.parse_math": False, "text.usetex": False, "font.family": fonts, "font.size": 9}
    every = [view for views in fields.values() for view in views]
    masks = [mask for view in every if view.middle for mask in view.middle.masks]
    classes = sorted({each for mask in masks for each in np.unique(mask).tolist() if each > 0})
    panels = []  # the height of each, its rows, and whether it shows their slices
    for name, views in fields.items():
        if not layout_of(batch, name).one_step:
            panels.append(((views[-1].row + 1) * _ROW_INCHES + 0.6, views, False))
        if sliced := [view for view in views if view.middle][:_MOST_SLICES]:
            panels.append((math.ceil(len(sliced) / _SLICES_ACROSS) * _SLICE_INCHES, sliced, True))
    heights = [height for height, _, _ in panels]
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in a field's name
        figure = Figure(figsize=(_BAND_INCHES + 1.3, min(sum(heights) + 0.5, 200)))
        figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.1)
        cells = figure.add_gridspec(len(heights), height_ratios=heights)
        for at, (_, views, is_sliced) in enumerate(panels):
            if not is_sliced:
                _bands(figure.add_subplot(cells[at]), views, list(batch[views[0].member.name].shape))
                continue
            grid = cells[at].subgridspec(math.ceil(len(views) / _SLICES_ACROSS), min(len(views), _SLICES_ACROSS))
            for number, view in enumerate(views):
                _slice(figure.add_subplot(grid[number]), view, classes)
        handles = _legend(every, classes)
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
        figure.savefig(path, dpi=130)


def _legend(views: list[SampleView], classes: list[int]) -> list[Any]:
    """A mask's ids have names, where one mask of the recipe has named classes."""
    flags = {flag for view in views for flag in view.learned}
    colours = [
        (label, colour) for flag, label, colour in ((0, "token", _REAL), (1, "learned", _LEARNED)) if flag in flags
    ]
    named = {tuple(view.member.field.option("classes") or ()) for view in views if view.member.kind.spatial_axes} - {()}
    names = dict(enumerate(named.pop())) if len(named) == 1 else {}
    if len(classes) <= len(_MASK_COLOURS):  # beyond that, colours repeat
        colours += [(visible(f"mask: {names.get(each, each)}"), colour) for each, colour in zip(classes, _MASK_COLOURS)]
    cut = Line2D([], [], color=_CUT, marker="|", markersize=11, markeredgewidth=2.5, linestyle="", label="cut")
    return [
        *(Patch(facecolor=colour, label=label) for label, colour in colours),
        Patch(label="padding", **_PADDING),
        cut,
    ]


def _bands(axes: Axes, views: list[SampleView], shape: list[int]) -> None:
    field, width, rows = views[0].member.field, max(views[0].width, 1), views[-1].row + 1
    policy = f"follows {field.follows}" if field.follows else f"{field.length.source}: {field.length.chosen}"
    mfcc, kind = field.option("mfcc"), "log-mel frames" if field.option("features") == "mel" else field.kind
    kind = f"MFCC frames (the first {mfcc.n_mfcc} values)" if mfcc else kind
    if not _has_glyphs("".join({token for view in views for token in view.tokens})):
        policy += "   (ids stand for characters that no installed font has)"
    axes.set_title(visible(f"{field.name}   {shape}   {kind}, {policy}"), loc="left", fontweight="bold")
    for row in range(rows):
        _box(axes, 0, width, row, **_PADDING)
    for view in views:
        if not len(view.values):
            word = "absent" if field.optional else "empty"
            axes.text(width / 2, view.row, word, ha="center", va="center", bbox={"color": _PADDING["facecolor"]})
            continue
        if view.tokens:
            _tokens(axes, view)
        elif view.values.size:
            (_planes if view.values.ndim >= 3 else _frames)(axes, view)
        _box(axes, view.start, view.stop, view.row, fill=False, edgecolor=_INK, linewidth=0.5, zorder=3, clip_on=False)
        _cuts(axes, view)
    names = [[view.place for view in views if view.row == row] for row in range(rows)]
    axes.set_yticks(range(rows), [each[0] if len(each) == 1 else f"{len(each)} samples" for each in names])
    axes.locator_params(axis="x", integer=True)
    axes.set(xlim=(0, width), ylim=(rows - 0.6, -0.7), aspect="auto")
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)


def _box(axes: Axes, start: float, stop: float, row: int, **style: Any) -> None:
    axes.add_patch(Rectangle((start, row - _BAND_HEIGHT / 2), stop - start, _BAND_HEIGHT, **style))


def _image(axes: Axes, view: SampleView, pixels: np.ndarray, **style: Any) -> None:
    extent = (view.start, view.stop, view.row + _BAND_HEIGHT / 2, view.row - _BAND_HEIGHT / 2)
    axes.imshow(pixels, extent=extent, aspect="auto", zorder=1, **style)


def _for_display(pixels: np.ndarray) -> np.ndarray:
    """Values scaled to 0..1, with the few darkest and brightest clipped."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(values, [0.5, 99.9])
    low, high = (low, high) if high > low else (values.min(), values.max())
    return ((values - low) / (high - low)).clip(0, 1) if high > low else (values > 0).astype(np.float32)


def _tokens(axes: Axes, view: SampleView) -> None:
    """Each token in its cell where they fit, and else the opening of each stretch between cuts and colours."""
    _image(axes, view, to_rgba_array([_REAL, _LEARNED])[None, list(map(int, view.learned))], interpolation="nearest")
    tokens = [token if _has_glyphs(token) else str(id_) for token, id_ in zip(view.tokens, view.values)]
    cell = 72 * _BAND_INCHES / view.width  # in points
    if cell >= 7:
        top = view.row - _BAND_HEIGHT / 2
        axes.vlines(range(view.start + 1, view.stop), top, top + _BAND_HEIGHT, "white", linewidth=0.7)
        for at, token in enumerate(tokens, view.start):
            size, turn, text = _fitted(token, cell)
            axes.text(at + 0.5, view.row, text, ha="center", va="center", fontsize=size, rotation=turn, color=_INK)
        return
    edges = {*view.gaps, *(np.flatnonzero(np.diff(view.learned)) + 1).tolist()}
    for start, stop in itertools.pairwise(sorted({0, len(tokens), *(edges if len(edges) <= 8 else ())})):
        words = (f"{token} " if len(token) > 1 and token.isdigit() else token for token in tokens[start:stop][:400])
        text = _shortened("".join(words).replace("·", "").replace("␣", " "), int((cell * (stop - start) - 8) / 4.6))
        axes.text(view.start + start + 4 / cell, view.row, text, va="center", fontsize=8, color=_INK)


def _fitted(token: str, cell: float) -> tuple[float, int, str]:
    """The font size, rotation and text that put a token in a cell: on one line, on two or three, or upright."""
    if (size := min(9, 1.4 * cell / max(_display_width(token), 1))) >= 6:
        return size, 0, token
    if (room := int(1.4 * cell / 6)) >= 3:
        return 6, 0, "\n".join(textwrap.wrap(_shortened(token, 3 * room), room, break_on_hyphens=False))
    return 6, 90, _shortened(token, 6)


def _has_glyphs(text: str) -> bool:
    """Whether an installed font can draw the text. A token that none can is drawn as its id."""
    if text.isascii():
        return True
    fonts = [font_manager.get_font(font_manager.findfont(name)) for name in matplotlib.rcParams["font.family"]]
    return all(any(font.get_char_index(ord(symbol)) for font in fonts) for symbol in text)


def _shortened(text: str, room: int) -> str:
    if _display_width(text) <= room:
        return text
    return next((f"{text[:size]}…" for size in range(room, 1, -1) if _display_width(text[:size]) < room), "")


def _display_width(text: str) -> int:
    return sum(1 + (symbol >= "\u2e80") for symbol in text)


def _frames(axes: Axes, view: SampleView) -> None:
    """Features as a heat map, and a lone one as a curve. Each has its own scale, except in a spectrogram."""
    values, field = np.nan_to_num(view.values.astype(np.float64), posinf=0, neginf=0), view.member.field
    if values.ndim == 2 and values.shape[1] > 1:
        mfcc = field.option("mfcc")
        axis = None if field.option("features") and not mfcc else 0
        scaled = ((values - values.mean(axis=axis)) / (values.std(axis=axis) + 1e-9)).T[: mfcc and mfcc.n_mfcc]
        _image(axes, view, scaled[::-1], cmap="viridis", vmin=-2.5, vmax=2.5, interpolation="nearest")
        return
    _box(axes, view.start, view.stop, view.row, facecolor="white", zorder=1)
    scaled = values.ravel() / (np.abs(values).max() or 1) * _BAND_HEIGHT * 0.45
    axes.plot(np.arange(view.start, view.stop) + 0.5, view.row - scaled, linewidth=0.6, zorder=2)


def _planes(axes: Axes, view: SampleView) -> None:
    """A picture whose columns are the steps; or as many slices, in their own proportions, as there is room for."""
    height, side = view.values.shape[-2:]
    if view.values.ndim == 3 and height in (1, 3) and not view.member.kind.spatial_axes:
        _image(axes, view, _for_display(view.values.transpose(2, 0, 1)), **_GREY)
        return
    room = (view.stop - view.start) / view.width * _BAND_INCHES / (_BAND_HEIGHT * _ROW_INCHES * side / height)
    count, thin = min(max(round(room), 1), len(view.values)), max(height // _THUMBNAIL_PIXELS, 1)
    chosen = view.values[((np.arange(count) + 0.5) * len(view.values) / count).astype(int)]
    planes = _for_display(chosen.reshape(count, -1, height, side)[:, 0, ::thin, ::thin])
    margin = min(max(round((room / count - 1) * planes.shape[2] / 2), 0), 16 * _THUMBNAIL_PIXELS)
    _image(axes, view, np.hstack(list(np.pad(planes, ((0, 0), (0, 0), (margin, margin))))), **_GREY)


def _cuts(axes: Axes, view: SampleView) -> None:
    """A bar at each cut with the count of steps that it took; one count for all, where they are many."""
    gaps, top = view.gaps, view.row - _BAND_HEIGHT / 2
    many = len(gaps) > 4
    bottom, line = (top, 0.8) if many else (top + _BAND_HEIGHT, 2.5)
    axes.vlines([view.start + at for at in gaps], top - 0.1, bottom, _CUT, linewidth=line, zorder=4, clip_on=False)
    for at, size in ({0: view.cut} if many else gaps).items():
        x, text = view.start + at, f" {size:,} cut{' in between' if many else ''} "
        side = "right" if x > 0.95 * view.width else "left"
        axes.text(x, top - 0.1 if many else top, text, ha=side, va="bottom", fontsize=7.5, color=_CUT, weight="bold")


def _slice(axes: Axes, sample: SampleView, classes: list[int]) -> None:
    """A slice at its true proportions, under its masks, with its cuts. `classes` are the ids in order of colour."""
    view = cast(SliceView, sample.middle)
    (height, width), (_, rows, columns), (_, target_rows, target_columns) = (
        view.box.size,
        view.box.source,
        view.box.target,
    )
    top, left = rows.start - target_rows.start, columns.start - target_columns.start  # of the batch's plane
    axes.add_patch(Rectangle((left, top), view.plane[1], view.plane[0], **_PADDING))
    whole: dict[str, Any] = {"extent": (0, width, height, 0), "interpolation": "nearest"}
    axes.imshow(_for_display(view.pixels), zorder=1, **_GREY, **whole)
    for mask in view.masks:
        overlay = np.zeros((height, width, 4))
        for class_id, colour in zip(classes, itertools.cycle(_MASK_COLOURS)):
            overlay[mask == class_id] = to_rgba(colour, 0.5)
        axes.imshow(overlay, zorder=2, **whole)
    title = sample.place + (f", slice {view.number + 1} of {sample.before}" if sample.before > 1 else "")
    title += f"\n{height} × {width}"
    if view.box.is_cut:
        shade = np.tile(to_rgba(_CUT, 0.3), (height, width, 1))
        shade[rows, columns] = 0
        axes.imshow(shade, zorder=3, **whole)
        corner, (kept_height, kept_width) = (columns.start, rows.start), view.box.kept
        axes.add_patch(Rectangle(corner, kept_width, kept_height, fill=False, ec=_CUT, lw=2, zorder=4, clip_on=False))
        title += f", cut to {kept_height} × {kept_width}"
    axes.set_title(title, fontsize=8.5, color=_INK)
    axes.set(xlim=_limits(width, left, view.plane[1]), ylim=_limits(height, top, view.plane[0])[::-1])
    axes.set_aspect(view.aspect, anchor="N")
    axes.set_axis_off()


def _limits(size: int, start: int, wanted: int) -> tuple[float, float]:
    """What is shown of an axis: the slice's `size`, and some of a plane of `wanted` that begins at `start`."""
    return max(min(start, 0), -_MOST_PADDING * size), min(max(start + wanted, size), (1 + _MOST_PADDING) * size)
