# Chats in which the assistant calls tools. Its calls and answers are learned, and the tools' results are not.
# Samples: {"conversations": [{"from": "human", "value": "..."}, {"from": "function_call", "value": "{...}"},
#           {"from": "observation", "value": "..."}, {"from": "gpt", "value": "..."}], "tools": "[{...}]"}
# OpenAI's form, with role, content and tool_calls, works too: set key to where the messages are.
version: 1
fields:
  input_ids:
    kind: text
    key: conversations
    tokenizer: bytes_chat  # for trying it out. Pass your model's as tokenizer=; its template must have tools
    chat: {tools: tools}
    # A long chat loses its oldest exchanges, and keeps its system prompt and its tools.
    length: {source: outlier, policy: crop, anchor: head, max: 8192, cut_first: turns}
    targets: {objective: causal}
    outputs: huggingface
batching: {max_tokens: 16384}
