# Patches for training a 3-D segmentation network, in the shapes that MONAI's networks and losses take.
# Samples: {"image": a NIfTI file, a DICOM folder or an array, "mask": its segmentation, in any orientation}
# Flip both at random with augment={"image": f, "mask": f}. To predict whole scans, use scan_slabs.
version: 1
fields:
  image:
    kind: image
    intensity: standardize  # for MRI. For CT, give a window in Hounsfield units, such as [-175, 250]
    channels: 1
    out_axis: 2  # [B, 1, D, H, W]
    # Every patch has 32 x 32 x 32 voxels: a random window of a larger scan, or a smaller scan with padding.
    length: {source: noise, policy: window, max: 32}
    pad: {to: max}
    crop_or_pad: [32, 32]
    plane: {policy: window}
    foreground: {of: mask, share: 0.5}  # half of the patches are centred on a labelled voxel
  mask:
    kind: image
    follows: image
    dtype: int64
    channels: 1
    out_axis: 2
    pad: {value: 0}  # background, since Dice losses ignore no id
batching: {batch_size: 4}
