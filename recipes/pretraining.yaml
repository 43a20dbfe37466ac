# Pre-training: long documents are split and all are packed, so that every token comes once an epoch.
# Samples: {"text": "..."}
version: 1
fields:
  input_ids:
    kind: text
    key: text
    tokenizer: openai-community/gpt2  # or pass your model's as tokenizer=
    eos: if_complete  # only a document's last piece ends with it
    length: {policy: split, max: "${batching.pack}"}
    targets: {objective: causal}
    outputs: huggingface  # the pieces of a row do not see each other
batching: {pack: 1024, batch_size: 8}  # eight rows
