# Instruction tuning in Chinese, for a model of your own that does not shift its targets.
# Samples: {"prompt": "...", "completion": "..."}
version: 1
fields:
  input_ids:
    kind: text
    # About one token for each character. Pass tokenizer= to use one that was trained on your text.
    tokenizer: google-bert/bert-base-multilingual-cased
    parts:
      - {key: prompt, template: "用户:{}\n助手:", learn: false}
      - {key: completion}
    bos: true
    eos: true
    length: {source: outlier, policy: crop, anchor: head, max: 128}
    pad: {to: max}  # always 128 wide
    targets: {objective: causal, shift: true}  # labels[t] is the token after input_ids[t]
batching: {batch_size: 16}
