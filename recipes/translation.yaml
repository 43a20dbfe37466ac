# Translation with an encoder-decoder model. Source and target are each padded to their own width.
# Samples: {"source": "...", "target": "..."}
version: 1
fields:
  input_ids:
    kind: text
    key: source
    tokenizer: google-t5/t5-small
    # Half a sentence has no translation, so nothing is cut.
    length: {source: task, max: 512}
    outputs: huggingface
  labels:
    kind: sequence_label
    key: target
    tokenizer: ${fields.input_ids.tokenizer}
    length: {source: task, max: 512}
    outputs: huggingface  # the model makes its decoder inputs from the labels
batching: {by: [input_ids, labels], max_tokens: 4096}
