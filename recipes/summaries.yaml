# Summaries, or answers to instructions, for an encoder-decoder model. Unlike in translation, long texts are cut.
# Samples: {"source": "...", "target": "..."}
version: 1
fields:
  input_ids:
    kind: text
    key: source
    tokenizer: google-t5/t5-small  # or pass your model's as tokenizer=
    # A summary still fits an article that has lost its end.
    length: {source: outlier, policy: crop, anchor: head, max: 512}
    outputs: huggingface
  labels:
    kind: sequence_label
    key: target
    tokenizer: ${fields.input_ids.tokenizer}
    length: {source: outlier, policy: crop, anchor: head, max: 128}
    outputs: huggingface  # the model makes its decoder inputs from the labels
batching: {by: [input_ids, labels], max_tokens: 4096}
