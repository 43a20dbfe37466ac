# The perplexity of texts that are longer than the model's context, by a sliding window. Load it with train=False.
# Samples: {"text": "..."}
version: 1
fields:
  input_ids:
    kind: text
    key: text
    tokenizer: distilbert/distilgpt2
    # The overlap is context only: every token but a text's first is a target exactly once.
    length: {policy: split, max: 1024, overlap: 512}
    targets: {objective: causal}
    outputs: huggingface
batching: {max_tokens: 4096, evaluate: by_length}
