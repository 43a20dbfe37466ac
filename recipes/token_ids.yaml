# Fine-tuning a causal model on samples that are tokenized already, and that say which of their tokens are learned.
# Samples: {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}
# For ready labels, with -100 where nothing is learned, write targets: {given: labels}.
version: 1
fields:
  input_ids:
    kind: text  # it pads with 0. For your model's pad id, pass its tokenizer=
    length: {source: outlier, policy: crop, anchor: head, max: 2048}
    targets: {objective: causal, learn: completion_mask}
    outputs: huggingface
batching: {max_tokens: 8192}
