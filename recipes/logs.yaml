# Log lines, among which a stack trace or a dumped payload is not worth a wide batch.
# Samples: {"text": "..."}, or the bare line
version: 1
warn_drop_rate: 0.05  # warn once if more than this share is dropped
fields:
  text:
    kind: text
    tokenizer: bytes
    # Longer lines, and empty ones, are dropped and counted in collator.stats().
    length: {source: outlier, max: 512, min: 1}
batching: {batch_size: 64}
