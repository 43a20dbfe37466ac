# Named entities that are given as spans of characters, as annotation tools export them. Each token gets a BIO tag.
# Samples: {"text": "Ada lives in Paris.", "entities": [{"start": 13, "end": 18, "label": "LOC"}]}
version: 1
fields:
  input_ids:
    kind: text
    key: text
    tokenizer: google-bert/bert-base-cased  # or pass your model's as tokenizer=
    length: {policy: split, max: 512, overlap: 64}
    outputs: huggingface
  labels:
    kind: sequence_label
    key: entities
    follows: input_ids
    spans: true
    classes: [O, B-PER, I-PER, B-ORG, I-ORG, B-LOC, I-LOC, B-MISC, I-MISC]  # CoNLL's: list your own
batching: {max_tokens: 8192, evaluate: by_length}
