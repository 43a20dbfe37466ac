# Instruction tuning with next to no padding: whole samples share a row, and cannot see each other.
# Samples: {"prompt": "...", "completion": "..."}
version: 1
fields:
  input_ids:
    kind: text
    tokenizer: openai-community/gpt2
    parts:
      - {key: prompt, template: "User: {}\nAssistant:", learn: false}
      - {key: completion, template: " {}"}
    eos: true
    length: {source: outlier, policy: crop, anchor: head, max: "${batching.pack}"}
    targets: {objective: causal}
    outputs: huggingface  # position_ids that restart with each sample, and no mask
batching: {pack: 1024, batch_size: 8}  # eight rows
