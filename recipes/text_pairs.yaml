# Two texts that an encoder reads together, and their class: entailment, paraphrases, reranking.
# Samples: {"sentence1": "...", "sentence2": "...", "label": 2}
version: 1
fields:
  input_ids:
    kind: text
    tokenizer: google-bert/bert-base-uncased  # or pass your model's as tokenizer=
    pair: [sentence1, sentence2]
    length: {source: outlier, policy: crop, anchor: head, max: 512}  # the longer text is cut first
    outputs: huggingface
  labels: {kind: label, key: label}  # for a score, add dtype: float32
batching: {batch_size: 32}
