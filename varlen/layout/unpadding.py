"""The way back: from a tensor that lies as a field does, such as a model's output, to each sample and its file."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from varlen.errors import VarlenError, brief
from varlen.layout.contents import FieldLayout, StepAxis
from varlen.layout.planes import Box


def check_stride(stride: object) -> None:
    if not isinstance(stride, int) or stride < 1:
        raise VarlenError(f"stride is {brief(stride)}; expected a whole number of input steps for each output step")


def as_rows(values: Tensor, own: Tensor, layout: FieldLayout, axis: StepAxis, stride: int, key: str) -> Tensor:
    """`values` as `[rows, steps, ...]`. Their steps lie on axis 1, or as those of `own`, the batch's `key`, do."""
    rows, width, first = layout.place.rows, layout.place.width, axis.axis
    # By its own padding, a strided convolution gives a step more or less than its share.
    widths = range(width // stride - 1, width // stride + 2) if stride > 1 else [width]
    plane = own.movedim(first, 1).shape[-2:] if layout.boxes and axis.has_plane else ()
    if plane and (values.ndim, own.ndim) == (4, 5):  # the channels are gone, as after an argmax
        first = max(first % 5 - 1, 1)
    # A network puts its channels where it likes: before the steps as a convolution does, or after them.
    for steps in (first, 1, -1 - len(plane)) if plane else (first, 1):
        if values.ndim > 1 and -values.ndim <= steps < values.ndim:
            grid = values.movedim(steps, 1)
            if (
                len(grid) == rows
                and grid.shape[1] in widths
                and (not plane or grid.ndim < 4 or grid.shape[-2:] == plane)
            ):
                return grid
    expected = "each of its steps" if stride == 1 else f"every {stride} of its steps"
    raise VarlenError(
        f"the values have the shape {list(values.shape)}, and {key!r} has {list(own.shape)}: {rows} rows of {width} "
        f"steps. Pass a value for {expected}, padding included. If the model downsamples, set stride= to its factor"
    )


def without_padding(grid: Tensor, layout: FieldLayout, axis: StepAxis, stride: int) -> list[Tensor]:
    """A view of each sample in `[rows, steps, ...]`."""
    samples = []
    for (row, start), size in zip(layout.place.slots(), layout.place.sizes):
        if start % stride and size:
            raise VarlenError(
                f"a sample starts at step {start} of its row, which is no multiple of the stride {stride}, so the "
                "model's steps do not line up with it. Pad on the right, and do not pack"
            )
        samples.append(grid[row, start // stride : -(-(start + size) // stride) if size else 0])
    if layout.boxes and axis.has_plane and grid.ndim > 3:
        return [sample[box.target] for sample, box in zip(samples, layout.boxes)]
    return samples


def in_original_axes(values: Tensor, slices: np.ndarray, depth: int, box: Box | None, key: str) -> Tensor:
    """`values` for some `slices` of a stack of `depth`, in the size and the axes of the array that its file holds.

    What was cut off is zero, and what was scaled is scaled back.
    Channels come last, and a single channel is dropped. `key` is for messages.
    """
    if box is None or values.ndim not in (3, 4) or values.shape[-2:] != box.kept:
        raise VarlenError(
            f"original=True takes a value for each voxel of an image field, and {key!r} has {list(values.shape[1:])} "
            "for each step. Leave it out, or pass the network's output at full resolution"
        )
    if box.reshaped:
        raise VarlenError(
            f"original=True cannot undo the transform of {key!r}, which changed the size of a sample. Crop with "
            "crop_or_pad or length, and scale with size, which can be undone; or leave original out"
        )
    channels = values if values.ndim == 4 else values[:, None]
    whole = channels.new_zeros((depth, *box.size, channels.shape[1]))
    whole[torch.tensor(slices), box.source[1], box.source[2]] = channels.movedim(1, -1)
    if box.scaled_from not in (None, box.size):
        mode = "bilinear" if whole.is_floating_point() else "nearest-exact"
        whole = interpolate(whole.movedim(-1, 1).double(), box.scaled_from, mode=mode).to(whole.dtype).movedim(1, -1)
    back = box.from_file.inverse()
    return whole.permute(*back.axes, 3).flip([axis for axis in range(3) if back.flips[axis]]).squeeze(3).contiguous()
