# Next-token training on a raw corpus.
# Samples: the (x, y, index) items of varlen.TokenWindows
version: 1
fields:
  x:
    kind: text
    outputs: {mask: null, lengths: null}  # every window is full
  y: {kind: sequence_label, follows: x}
  index: {kind: label}
batching: {batch_size: 32}
