"""A model that notes what it is given, and quiet training arguments."""

import inspect

import pytest
import torch
import transformers

needs_shifted_count = pytest.mark.skipif(
    "_loss_shifts_labels" not in inspect.getsource(transformers.trainer),
    reason="this transformers counts a peer's first label, which no token predicts, when it averages the loss",
)
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    return kind(str(folder), **{**QUIET, "optim": "sgd", "learning_rate": 0.1, **options})


def recipe(field=None, **batching):
    return {
        "fields": {"input_ids": {"kind": "text", "key": "ids", "outputs": "huggingface", **(field or {})}},
        "batching": batching,
    }


class Echo(torch.nn.Module):
    """Predicts its own input, and notes each row's first token, which tells the sample and the window."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.seen, self.evaluated = torch.nn.Embedding(97, 1), [], []

    def forward(self, input_ids, labels=None, return_loss=True, **others):
        assert len(input_ids)
        (self.seen if self.training else self.evaluated).append(input_ids[:, 0].tolist())
        return {"loss": self.table(input_ids[:, 0] % 97).square().mean(), "logits": input_ids}

    def result(self):
        return {"seen": self.seen, "weights": self.table.weight.tolist(), "evaluated": self.evaluated}


def tiny_llama(tokenizer, kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes, **options))
