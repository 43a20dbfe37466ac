# Instruction tuning for GPT-2: model(**batch) learns the answers alone.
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
    # A long sample loses the tail of its answer. One whose question alone fills the row is rejected;
    # cut_first: prompt would shorten the question instead.
    length: {source: outlier, policy: crop, anchor: head, max: 1024}
    targets: {objective: causal}
    outputs: huggingface
batching: {max_tokens: 4096}
