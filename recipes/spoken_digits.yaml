# Spoken commands or digits, as 39-dimensional MFCC frames.
# Samples: {"audio": a file or a waveform, "label": 7}
version: 1
fields:
  audio:
    kind: audio
    mfcc: {n_mfcc: 13, deltas: 2, normalize: true}
    # A clip is long because its speaker is slow or the recording ran on, so length is noise.
    # Keep the loudest 0.64 s: the centre of a long clip may be silence.
    length: {source: noise, max: 64, anchor: energy}
  label: {kind: label}
batching: {batch_size: 32, max_padding: 0.2}
