# CT scans, in Hounsfield units.
# Samples: {"image": a folder of DICOM slices, a NIfTI, DICOM or TIFF file, or an array [slices, H, W]}
version: 1
fields:
  image:
    kind: image
    # The number of slices follows the scan range that the operator chose: keep the middle.
    length: {source: noise, max: 32}
    crop_or_pad: [256, 256]
    pad: {value: -1024}  # air
batching: {batch_size: 4}
