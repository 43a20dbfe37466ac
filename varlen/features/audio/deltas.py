"""Differences between neighbouring frames, appended to each frame as librosa and torchaudio compute them."""

from __future__ import annotations

from functools import cache

import numpy as np

from varlen._util.extras import require

REACH = 8
"""No delta depends on a frame that is further away than this."""


def fitted_deltas(frames: np.ndarray, orders: int) -> np.ndarray:
    """librosa's: a fit over nine frames, or over all of a shorter clip. The ends take the nearest fit."""
    count, width = len(frames), min(9, len(frames))
    fitted = _slide(_derivatives(width, orders), frames)
    start, stop = width // 2, width // 2 + len(fitted)
    out = np.empty((count, 1 + orders, frames.shape[1]), np.float32)
    out[:, 0] = frames
    out[:start, 1:], out[start:stop, 1:], out[stop:, 1:] = fitted[0], fitted, fitted[-1]
    return out.reshape(count, -1)


def repeated_deltas(frames: np.ndarray, orders: int) -> np.ndarray:
    """torchaudio's: the slope over five frames with the ends repeated, and then the slope of that."""
    parts = [frames]
    for _ in range(orders):
        first, last = parts[-1][:1], parts[-1][-1:]
        parts.append(_slide(_derivatives(5, 1), np.concatenate([first, first, parts[-1], last, last]))[:, 0])
    return np.concatenate(parts, axis=1)


@cache
def _derivatives(width: int, orders: int) -> np.ndarray:
    """Row k weighs `width` frames to give the derivative of order k + 1 of the polynomial fitted to them."""
    savgol_coeffs = require("scipy.signal", "audio", "mfcc.deltas").savgol_coeffs
    weights = np.zeros((orders, width), np.float32)
    for order in range(1, min(orders + 1, width)):
        weights[order - 1] = savgol_coeffs(width, order, deriv=order, use="dot")
    return weights


def _slide(weights: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Each row of `weights` over each window of contiguous `frames`, as [windows, rows, coefficients]."""
    rows, width = weights.shape
    count, size = len(frames) - width + 1, frames.shape[1]
    shifted = np.ndarray((width, count * size), frames.dtype, frames.data, strides=frames.strides)
    return np.einsum("rw,wx->rx", weights, shifted).reshape(rows, count, size).swapaxes(0, 1)
