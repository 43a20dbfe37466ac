# A tag for each word of texts of any length. varlen.Merger("labels") gives one prediction for each word.
# Samples: {"tokens": ["a", "list", "of", "words"], "tags": [5, 7, 1, 7]}
version: 1
fields:
  input_ids:
    kind: text
    key: tokens
    tokenizer: google-bert/bert-base-cased
    length: {policy: split, max: 512, overlap: 64}
    outputs: huggingface
  labels: {kind: sequence_label, key: tags, follows: input_ids}  # on each word's first token
batching: {max_tokens: 8192, evaluate: by_length}
