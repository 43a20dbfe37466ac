"""A DICOM series: the order of its frames, whether they make one whole stack, and where that lies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from varlen.errors import SampleError
from varlen.io.guards import check_volume, named, unsupported
from varlen.io.images.dicom_file import Frame, decode, read_frames
from varlen.io.images.files import File
from varlen.io.images.geometry import TOLERANCE, Geometry, grid
from varlen.io.images.stack import Stack

_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_SAME_PLACE = 1e-5  # mm
_SAME_DIRECTION = 0.02  # between direction cosines: about a degree
_SAME_SPACING = 0.05  # as a share of the spacing


def open_series(paths: Sequence[File], origin: File | str, indices: bool, whole: bool = False) -> Stack:
    """The frames of one series, by rising position, each with the values that its own header defines.

    `origin` names the series in messages. With `whole`, a gap that a lost slice would leave is an error.
    """
    if not (frames := [frame for path in paths for frame in read_frames(path, whole, indices)]):
        raise unsupported(origin, "holds no DICOM image. Give the folder of a series")
    frames = _in_order(frames, origin, whole)
    shape, dtype = (len(frames), *frames[0].shape), np.result_type(*{frame.dtype for frame in frames})
    check_volume(origin, shape, dtype)

    def slices(numbers: list[int]) -> Iterator[np.ndarray]:
        for _, of_one_file in groupby((frames[number] for number in numbers), lambda frame: frame.path):
            yield from decode(list(of_one_file))

    return Stack.of_file(origin, shape, dtype, slices, alpha=False, white=frames[0].white, geometry=_geometry(frames))


def _in_order(frames: list[Frame], origin: File | str, whole: bool) -> list[Frame]:
    """Sort by position along the slice normal; without positions by instance number, else as given."""
    _check_alike(frames, origin)
    positioned = frames[0].position is not None
    if positioned:
        orientation = frames[0].orientation or _AXIAL
        depths = np.array([frame.position for frame in frames]) @ np.cross(orientation[:3], orientation[3:])
    elif _numbered(frames):
        depths = np.array([frame.number for frame in frames], float)
    else:
        return sorted(frames, key=lambda frame: frame.number or 0)
    if np.ptp(depths) < _SAME_PLACE and len({frame.path for frame in frames}) == 1:
        return frames  # one position for the whole file: a film, or frames in the order stored
    order = np.argsort(depths, kind="stable")
    frames, gaps = [frames[place] for place in order], np.diff(depths[order])
    if gaps.min() < _SAME_PLACE:
        raise SampleError(
            f"{named(origin)} has two slices at one position, {_pair(frames, gaps.argmin())}. "
            "Remove the copy, or give each echo or time point as a series of its own",
            "wrong_shape",
        )
    holes = _holes(frames, gaps, positioned) if whole else np.empty(0, int)
    if len(holes):
        raise SampleError(
            f"{named(origin)} has a missing slice between {_pair(frames, holes[0])}. "
            "Restore it, or give the slices as a list of files to accept the gap",
            "missing_file",
        )
    return frames


@np.errstate(all="ignore")
def _geometry(frames: list[Frame]) -> Geometry | None:
    """The grid of frames that are in order; None if they lack a position, an orientation or a pixel spacing."""
    first = frames[0]
    if first.position is None or first.orientation is None or first.spacing is None:
        return None
    to_ras = np.array([-1.0, -1.0, 1.0])  # DICOM's coordinates grow to the left and the back
    positions = np.array([frame.position for frame in frames]) * to_ras
    along_row, along_column = np.reshape(first.orientation, (2, 3)) * to_ras
    normal = np.cross(along_row, along_column)
    step = (positions[-1] - positions[0]) / (len(frames) - 1) if len(frames) > 1 else normal
    affine = np.eye(4)
    affine[:3] = np.transpose([step, along_column * first.spacing[0], along_row * first.spacing[1], positions[0]])
    upright_and_even = positions[0] + np.outer(np.arange(len(frames)), normal * (step @ normal))
    regular = np.abs(positions - upright_and_even).max() <= TOLERANCE * min(first.spacing)
    return grid(affine, (len(frames), *first.shape[-2:]), positions=None if regular else positions)


def _check_alike(frames: list[Frame], origin: File | str) -> None:
    first = frames[0]
    for frame in frames:
        turn = max(abs(a - b) for a, b in zip(frame.orientation or _AXIAL, first.orientation or _AXIAL))
        if frame.series != first.series:
            fault = f"{len({frame.series for frame in frames})} series"
        elif frame.shape != first.shape:
            fault = f"slices of shapes {first.shape} and {frame.shape}"
        elif (frame.position is None) != (first.position is None):
            fault = "slices with a position and slices without"
        elif any(abs(a - b) > 1e-3 * abs(b) for a, b in zip(frame.spacing or (), first.spacing or ())):
            fault = f"slices with the pixel spacings {first.spacing} and {frame.spacing}"
        elif turn > _SAME_DIRECTION:
            fault = "slices of different orientations, such as a localizer"
        else:
            continue
        raise SampleError(
            f"{named(origin)} holds {fault}: compare {_pair([first, frame], 0)}. "
            "Give each stack a folder of its own, or list the files of one",
            "wrong_shape",
        )


def _holes(frames: list[Frame], gaps: np.ndarray, positioned: bool) -> np.ndarray:
    """The gaps where a slice is missing. Scanners do change the spacing, so unevenness alone proves nothing.

    Where instance numbers count the slices, a hole is a skipped number at a gap unlike the usual one. Where
    they do not, it is a lone gap that is a multiple of the even spacing around it.
    """
    if positioned and _numbered(frames):
        steps = np.diff([frame.number or 0 for frame in frames])
        if (steps > 0).all() or (steps < 0).all():
            skips = abs(steps) > 1
            if not skips.all():
                return np.flatnonzero(skips & (abs(gaps / np.median(gaps[~skips]) - 1) > _SAME_SPACING))
    ratios = gaps / np.sort(gaps)[(len(gaps) - 1) // 2]
    multiple = abs(ratios - ratios.round()) < _SAME_SPACING
    even = multiple & (ratios.round() == 1)
    # A gap at either end has one neighbour to judge by, so it takes a longer even run.
    around = np.pad(even, 1, constant_values=even.sum() >= 4)
    return np.flatnonzero(multiple & (ratios > 1.5) & around[:-2] & around[2:])


def _numbered(frames: list[Frame]) -> bool:
    return len({frame.number for frame in frames} - {None}) == len(frames)


def _pair(frames: list[Frame], place: int | np.integer) -> str:
    one, other = frames[place], frames[place + 1]
    if one.path == other.path:
        return f"frames {one.place + 1} and {other.place + 1} of {one.path.name!r}"
    return f"{one.path.name!r} and {other.path.name!r}"
