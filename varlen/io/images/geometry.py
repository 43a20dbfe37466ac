"""Where a scan's voxels lie in the patient, and the flips and transposes that bring two scans into the same axes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError

TOLERANCE = 0.1
"""How far apart, in voxels, two grids may lie anywhere and still be one grid. Headers round their numbers."""

_SAME_DIRECTION = 0.9995  # the cosine of about two degrees


class AxisTurn(NamedTuple):
    """A transpose and flips of (slices, rows, columns): new axis `n` is old axis `axes[n]`, reversed if `flips[n]`."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    @classmethod
    def to_front(cls, axis: int) -> AxisTurn:
        """The turn that moves `axis` before the other two."""
        return cls((axis, *(other for other in range(3) if other != axis)))

    def then(self, other: AxisTurn) -> AxisTurn:
        """The one turn that does this one and then `other`."""
        flips = tuple(self.flips[axis] != flip for axis, flip in zip(other.axes, other.flips))
        return AxisTurn(tuple(self.axes[axis] for axis in other.axes), flips)

    def inverse(self) -> AxisTurn:
        axes = tuple(self.axes.index(axis) for axis in range(3))
        return AxisTurn(axes, tuple(self.flips[axis] for axis in axes))

    def apply(self, stack: np.ndarray) -> np.ndarray:
        """A view of `[S, H, W]` or `[S, C, H, W]` in the new axes. Channels stay second."""
        spatial = (0, stack.ndim - 2, stack.ndim - 1)
        moved = np.moveaxis(stack, [spatial[axis] for axis in self.axes], spatial)
        return np.flip(moved, tuple(itertools.compress(spatial, self.flips)))


NO_TURN = AxisTurn()
FROM_NIFTI = AxisTurn((2, 0, 1))
"""NIfTI's `[i, j, k]` becomes the stack `[k, i, j]`."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """The grid of a stack.

    Attributes:
        affine: 4x4, from (slice, row, column, 1) to coordinates that grow to the patient's right, front and top.
        size: the number of slices, rows and columns.
        unit: the millimetres in one unit of those coordinates, if the header says.
        positions: each slice's first voxel, for a DICOM series that is tilted or unevenly spaced. NIfTI writers
            describe such a series in several ways, none of them exact.
        turn: what has been done to the stack's axes since it was opened.
    """

    affine: np.ndarray
    size: tuple[int, ...]
    unit: float | None = 1.0
    positions: np.ndarray | None = None
    turn: AxisTurn = NO_TURN

    @property
    def spacing(self) -> np.ndarray:
        """The distance between neighbouring slices, rows and columns."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def turned(self, turn: AxisTurn) -> Geometry:
        """The same voxels, indexed in the new axes."""
        to_old = np.zeros((4, 4))
        to_old[3, 3] = 1
        for new, (old, flip) in enumerate(zip(turn.axes, turn.flips)):
            to_old[old, new], to_old[old, 3] = (-1, self.size[old] - 1) if flip else (1, 0)
        size = tuple(self.size[axis] for axis in turn.axes)
        return replace(self, affine=self.affine @ to_old, size=size, turn=self.turn.then(turn))

    def turn_to_codes(self, codes: str) -> AxisTurn:
        """The turn after which the stack is what a NIfTI file with these axis codes, such as RAS, would give."""
        orientations = require("nibabel.orientations", "image", "Orienting a scan")
        wanted = orientations.axcodes2ornt([codes[axis] for axis in FROM_NIFTI.axes])
        return _as_turn(orientations.ornt_transform(orientations.io_orientation(self.affine), wanted))

    def turn_to(self, other: Geometry, name: str, resampled: bool = False) -> AxisTurn:
        """The turn that puts this grid on `other`, which messages call `name`.

        Any other difference is an error, except between grids of two sizes that are to be `resampled`.
        """
        own = self
        if self.unit and other.unit and self.unit != other.unit:
            own = replace(self, affine=np.diag([*[self.unit / other.unit] * 3, 1]) @ self.affine)
        if own.size == other.size and np.array_equal(own.affine, other.affine) and own.positions is None:
            return NO_TURN
        orientations = require("nibabel.orientations", "image", "Aligning two scans")
        turn = _as_turn(orientations.io_orientation(np.linalg.solve(other.affine, own.affine)))
        own = own.turned(turn)
        if not (resampled and own.size != other.size) and (difference := _difference(own, other)):
            raise SampleError(
                f"its grid differs from that of {name} by more than flips and transposes: {difference}. "
                "Resample it onto that grid or, if only its header is wrong, save it with the other's affine",
                "geometry",
            )
        return turn


def grid(
    affine: np.ndarray, size: tuple[int, ...], unit: float | None = 1.0, positions: np.ndarray | None = None
) -> Geometry | None:
    """The geometry that a header gives, or None if its affine places no volume."""
    usable = np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3
    return Geometry(affine, size, unit, positions) if usable else None


def _as_turn(orientation: np.ndarray) -> AxisTurn:
    """nibabel's form has, for each old axis, its new place and -1 if it is flipped."""
    return AxisTurn(tuple(int(axis) for axis in orientation[:, 0]), tuple((orientation[:, 1] < 0).tolist())).inverse()


def _difference(own: Geometry, other: Geometry) -> str | None:
    """How two grids in the same axes differ, in words; None if they are one grid."""
    if own.size != other.size:
        spacings = f"spaced {_numbers(own.spacing)} against {_numbers(other.spacing)}"
        return f"it has {_numbers(own.size)} voxels against {_numbers(other.size)}, {spacings}"
    if own.positions is not None and other.positions is not None:
        gaps, others = np.diff(own.positions, axis=0), np.diff(other.positions, axis=0)
        limit = TOLERANCE * other.spacing.min()
        if len(gaps) != len(others) or min(abs(gaps - others).max(), abs(gaps + others[::-1]).max()) > limit:
            return "the gaps between its slices are not the other's"
    if _distance(own, other) <= TOLERANCE or _approximates(own, other) or _approximates(other, own):
        return None
    varying = np.array(own.size) > 1
    if (abs(own.spacing / other.spacing - 1) * (np.array(own.size) - 1) > TOLERANCE).any():
        return f"its voxel spacing is {_numbers(own.spacing)} against {_numbers(other.spacing)}"
    cosines = (own.affine[:3, :3] * other.affine[:3, :3]).sum(axis=0) / own.spacing / other.spacing
    if (angle := np.degrees(np.arccos(cosines[varying].clip(-1, 1))).max(initial=0)) > 0.01:
        return f"its axes are rotated by {angle:.3g} degrees"
    return f"its origin is shifted by {_distance(own, other):.3g} voxels"


def _distance(own: Geometry, other: Geometry, slices: tuple[int, ...] | None = None) -> float:
    """How far apart the corners of two grids lie at most, in voxels. `slices` limits that to some slices."""
    ends = [(0, size - 1) for size in own.size]
    corners = np.array(list(itertools.product(slices or ends[0], *ends[1:], (1,)))).T
    return float(np.abs(np.linalg.solve(other.affine, own.affine @ corners) - corners).max())


def _approximates(regular: Geometry, series: Geometry) -> bool:
    """Whether `regular` is what a converter makes of a tilted or unevenly spaced DICOM series, slice for slice.

    Converters keep the first or the last slice in place. From there they step along the table or along the
    slice normal, by the first gap, the mean gap or the slice thickness.
    """
    if series.positions is None or regular.positions is not None:
        return False
    back, gaps = series.turn.inverse(), np.diff(series.positions, axis=0)
    regular, series = regular.turned(back), series.turned(back)
    if min(_distance(regular, series, (end,)) for end in (0, series.size[0] - 1)) > TOLERANCE:
        return False
    normal = np.cross(series.affine[:3, 1], series.affine[:3, 2])
    normal *= np.sign(normal @ series.affine[:3, 0]) / np.linalg.norm(normal)
    step = regular.spacing[0]
    direction = regular.affine[:3, 0] / step
    parallel = max(direction @ normal, direction @ series.affine[:3, 0] / series.spacing[0]) > _SAME_DIRECTION
    return bool(parallel and 0.99 * (gaps @ normal).min() <= step <= 1.01 * np.linalg.norm(gaps, axis=1).max())


def _numbers(values: tuple[int, ...] | np.ndarray) -> str:
    return " x ".join(f"{value:.5g}" for value in values)
