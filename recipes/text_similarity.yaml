# Two texts that are encoded apart, and how alike they are, as for sentence-transformers' CoSENT and cosine losses.
# Samples: {"sentence1": "...", "sentence2": "...", "score": 0.8}
version: 1
fields:
  sentence1:
    kind: text
    tokenizer: sentence-transformers/all-MiniLM-L6-v2  # or pass your model's as tokenizer=
    length: {source: outlier, policy: crop, anchor: head, max: 256}
  sentence2:
    kind: text
    tokenizer: ${fields.sentence1.tokenizer}
    length: ${fields.sentence1.length}
  score: {kind: label, dtype: float32}
batching: {by: [sentence1, sentence2], batch_size: 32}
