# Instructions in Alpaca's form, whose input may be empty or missing. The output is learned.
# Samples: {"instruction": "...", "input": "...", "output": "..."}
version: 1
fields:
  input_ids:
    kind: text
    tokenizer: openai-community/gpt2  # or pass your model's as tokenizer=
    parts:
      - {key: instruction, template: "### Instruction:\n{}\n\n", learn: false}
      - {key: input, template: "### Input:\n{}\n\n", learn: false, optional: true}
      - {template: "### Response:\n", learn: false}
      - {key: output}
    eos: true
    # A long sample loses the start of its input, and then the tail of its output.
    length: {source: outlier, policy: crop, anchor: head, max: 1024, cut_first: input}
    targets: {objective: causal}
    outputs: huggingface
batching: {max_tokens: 4096}
