# Language modelling on two corpora, each with a fixed share of the tokens, however large it is.
# Data: build_loader("mixed_corpora", {"web": web, "code": code}), with samples {"text": "..."}
version: 1
fields:
  input_ids:
    kind: text
    key: text
    tokenizer: openai-community/gpt2
    eos: true
    length: {policy: split, max: "${batching.pack}"}  # a long document becomes several pieces
    targets: {objective: causal}
    outputs: huggingface
batching:
  pack: 1024
  batch_size: 8
  mix: {shares: {web: 0.7, code: 0.3}, unit: tokens}
