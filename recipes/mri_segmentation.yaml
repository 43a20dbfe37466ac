# MRI volumes with a class for each voxel.
# Samples: {"image": a NIfTI file or an array, "mask": its segmentation}
version: 1
fields:
  image:
    kind: image
    length: {source: noise, max: 40}
    # Heights and widths are padded to the batch's largest; the pixel mask says which voxels are real.
    outputs: {pixel_mask: image_pixel_mask}
  mask:
    kind: image
    follows: image  # the same axes, the same slices and the same plane
    dtype: int64
    pad: {value: -100}  # what cross_entropy ignores
batching: {batch_size: 4, max_padding: 0.1}
