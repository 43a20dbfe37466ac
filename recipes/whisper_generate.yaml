# Transcribing with Whisper: model.generate(**batch). A recording over 30 s becomes several rows,
# and batch.indices tells whose each row is.
# Samples: {"audio": a file or a waveform}
version: 1
fields:
  input_features:
    kind: audio
    key: audio
    processor: openai/whisper-tiny
    length: {policy: split, max: 30s}
    outputs: huggingface
batching: {batch_size: 16}
