# A label for each frame of recordings of any length, such as voice activity. Each becomes overlapping pieces,
# and varlen.Merger("speech") joins a model's outputs for them again.
# Samples: {"audio": a file or a waveform, "labels": one for each 10 ms, absent when predicting}
version: 1
fields:
  speech:
    kind: audio
    key: audio
    mel: {backend: kaldi, n_mels: 80, snip_edges: false}
    length: {policy: split, max: 10s, overlap: 1s}
  labels:
    kind: sequence_label
    follows: speech
    follow_rate: 1   # 0.5 for a label every 20 ms
    follow_tolerance: 2
    optional: true
batching: {by: speech, max_seconds: 160}
