# CT scans, in Hounsfield units.
# Samples: {"image": a folder of DICOM slices, a NIfTI, DICOM or TIFF file, or an array [slices, H, W]}
version: 1
fields:
  image:
    kind: image
    # The number of slices follows the scan range that the operator chose: keep the middle.
    length: {source: noise, max: 32}
    # The central 256 x 256 pixels. Of a 512 x 512 slice that is a quarter, and most of a skull lies outside it.
    # stats() counts such scans as cropped. To keep whole slices, write [512, 512] or remove this line.
    crop_or_pad: [256, 256]
    pad: {value: -1024}  # air
batching: {batch_size: 4}
