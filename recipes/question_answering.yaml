# Extractive question answering, as in SQuAD. A long context is split, and the question opens every piece.
# Samples: {"question": "...", "context": "...", "answers": {"text": ["..."], "answer_start": [34]}}
version: 1
fields:
  input_ids:
    kind: text
    tokenizer: distilbert/distilbert-base-cased-distilled-squad  # or pass your model's as tokenizer=
    pair: [question, context]
    length: {policy: split, max: 384, overlap: 128}
    # To turn predictions into text, also ask for offsets and token_types: see docs/pieces.md.
    outputs: huggingface
  # A piece that lacks part of the answer points at its first token.
  start_positions: {kind: span, key: answers, follows: input_ids, edge: start}
  end_positions: {kind: span, key: answers, follows: input_ids, edge: end}
batching: {batch_size: 16, evaluate: by_length}
