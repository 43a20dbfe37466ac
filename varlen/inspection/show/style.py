"""What the parts of a picture share: its colours and sizes, and matplotlib, which is imported on first use."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from varlen._util.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

REAL, LEARNED, CUT, INK = "#d3e3f3", "#b5e0b0", "#d1352b", "#222222"
PADDING = {"facecolor": "#f6f6f6", "edgecolor": "#c9c9c9", "hatch": "////"}
BAND_INCHES = 11.0  # the width of a band, which is one row of the batch
ROW_INCHES = 0.5
BAND_HEIGHT = 0.68  # as a share of its row; the gap above it holds the cuts


def plotting(module: str = "") -> ModuleType:
    return require(f"matplotlib.{module}".rstrip("."), "cli", "Drawing a batch")


def band_box(axes: Axes, start: float, stop: float, row: int, **style: object) -> None:
    axes.add_patch(plotting("patches").Rectangle((start, row - BAND_HEIGHT / 2), stop - start, BAND_HEIGHT, **style))


def band_image(axes: Axes, pixels: np.ndarray, start: float, stop: float, row: int, **style: object) -> None:
    extent = (start, stop, row + BAND_HEIGHT / 2, row - BAND_HEIGHT / 2)
    axes.imshow(pixels, extent=extent, aspect="auto", zorder=1, **style)  # type: ignore[arg-type]


def for_display(pixels: np.ndarray) -> np.ndarray:
    """Values scaled to 0..1, with the few darkest and brightest clipped."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(values, [0.5, 99.9])
    low, high = (low, high) if high > low else (values.min(), values.max())
    return ((values - low) / (high - low)).clip(0, 1) if high > low else (values > 0).astype(np.float32)
