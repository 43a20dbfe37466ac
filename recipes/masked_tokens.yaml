# BERT's masked-token training, masked afresh in each epoch.
# Samples: {"text": "..."}, or the bare text
version: 1
fields:
  input_ids:
    kind: text
    key: text
    tokenizer: google-bert/bert-base-uncased
    length: {source: outlier, policy: window, max: 256}
    targets: {objective: masked, rate: 0.15}
    outputs: huggingface
batching: {max_tokens: 8192}
