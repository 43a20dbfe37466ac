# Whole scans as overlapping slabs of slices, to predict every voxel of scans that do not fit in memory at once.
# Samples: {"image": a NIfTI file, a DICOM folder or an array}
# varlen.Merger("image") joins the predictions, and its result(original=True) is in each file's own axes.
version: 1
fields:
  image:
    kind: image
    intensity: standardize  # as in training
    channels: 1
    out_axis: 2  # [B, 1, D, H, W]
    length: {policy: split, max: 32, overlap: 8}
    # A U-Net that halves its input four times needs sizes that 16 divides.
    pad: {multiple_of: 16}
    plane: {multiple_of: 16}
batching: {batch_size: 2}
