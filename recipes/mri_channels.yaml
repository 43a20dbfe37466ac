# Several MRI sequences of one patient as the channels of one volume.
# Samples: {"t1": a NIfTI file, "t2": ..., "flair": ..., "mask": a segmentation or None}, all on one grid
version: 1
fields:
  image:
    kind: image
    key: [t1, t2, flair]  # each is flipped and transposed into the axes of the first
    intensity: standardize  # each sequence by its own mean and deviation
    out_axis: 2  # [B, 3, D, H, W]
    pad: {multiple_of: 16}
    plane: {multiple_of: 16}
  mask:
    kind: image
    follows: image
    optional: true
    dtype: int64
    pad: {value: -100}  # what cross_entropy ignores
batching: {batch_size: 2}
