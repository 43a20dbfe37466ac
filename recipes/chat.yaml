# Multi-turn chat through the tokenizer's own template. The assistant's turns are learned.
# Samples: {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
version: 1
fields:
  input_ids:
    kind: text
    key: messages
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # or pass your model's as tokenizer=
    chat: true
    length: {source: outlier, policy: crop, anchor: head, max: 2048}
    targets: {objective: causal}
    outputs: huggingface
batching: {max_tokens: 8192}
