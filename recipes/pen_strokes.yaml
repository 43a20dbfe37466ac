# Handwriting or sketches as points in time.
# Samples: {"strokes": an array [points, 3] of x, y and pen-up, "label": 4}
version: 1
fields:
  strokes:
    kind: array
    finite: true
    # A slow hand gives more points for the same shape. A crop would lose part of it, so thin them evenly.
    length: {source: noise, policy: subsample, max: 128}
  label: {kind: label}
batching: {batch_size: 64}
