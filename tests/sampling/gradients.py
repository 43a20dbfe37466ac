"""Six jobs whose global batches must train exactly as one big padded batch does, here or as a rank under DDP."""

import copy
import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional

import varlen

VOCABULARY, WIDTH, LONGEST = 40, 8, 48
RNG = np.random.default_rng(0)


def tokens(least, most):
    return RNG.integers(3, VOCABULARY, RNG.integers(least, most)).tolist()


def sample(index):
    ids, prompt = tokens(4, LONGEST if index % 4 == 0 else 12), RNG.integers(1, 4)
    return {
        "ids": ids,
        "learn": [int(place >= prompt) for place in range(len(ids))],
        "tags": [-100 if token % 3 == 0 and place else token % 5 for place, token in enumerate(ids)],
        "label": None if index == 5 else index % 5,
        "other": tokens(2, 20),
    }


SAMPLES = [sample(index) for index in range(170)]


class Model(nn.Module):
    """One layer of attention, whose mask the collator makes, and a head for each job."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.loss = loss
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.attend, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.double()

    def forward(self, batch):
        states = self.tokens(batch["ids"]) + self.positions(batch["positions"])
        attended = functional.scaled_dot_product_attention(
            *self.attend(states)[:, None].chunk(3, -1), batch["attention"]
        )
        return self.loss(self, (states + attended[:, 0]).tanh(), batch)


def token_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def next_token(model, states, batch):
    return token_loss(model.head(states)[:, :-1], batch["labels"][:, 1:])


def same_token(model, states, batch):
    return token_loss(model.head(states), batch["labels"])


def pooled(states, batch):
    return (states * batch["ids_mask"][..., None]).sum(1) / batch["ids_lengths"][:, None]


def classify(model, states, batch):
    return functional.cross_entropy(model.head(pooled(states, batch)), batch["label"])


def translate(model, states, batch):
    decoded = (model.tokens(batch["decoder"]) + pooled(states, batch)[:, None]).tanh()
    return token_loss(model.head(decoded), batch["labels"])


def prefer(model, states, batch):
    losses = functional.cross_entropy(model.head(states)[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
    chosen, rejected = (-losses.sum(1)).chunk(2)
    return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def text(causal=False, **more):
    outputs = {"positions": "positions", "attention": "attention"}
    return {"ids": {"kind": "text", "outputs": outputs, "attention": {"causal": causal}, **more}}


LABELS = {"kind": "sequence_label"}
MASKING = {"objective": "masked", "mask_id": 1, "rate": 0.3}
WINDOWS = {"source": "noise", "policy": "window", "max": 24}
PADDED, PACKED = {"max_tokens": 2 * LONGEST}, {"pack": LONGEST, "batch_size": 2}
# The fields, the loss and the batching.
JOBS = {
    "causal": (text(True, targets={"learn": "learn"}), next_token, PADDED),
    "causal, packed": (text(True, targets={"learn": "learn"}), next_token, PACKED),
    "causal, split": (text(True, targets={}, length={"policy": "split", "max": 16, "overlap": 4}), next_token, PADDED),
    "masked tokens": (text(targets=MASKING, vocab_size=VOCABULARY, length=WINDOWS), same_token, PADDED),
    "classifier": ({**text(), "label": {"kind": "label"}}, classify, PADDED),
    "tagging": ({**text(length=WINDOWS), "labels": {**LABELS, "key": "tags", "follows": "ids"}}, same_token, PACKED),
    "seq2seq": (
        {**text(), "labels": {**LABELS, "key": "other", "decoder_start": 2, "outputs": {"decoder_inputs": "decoder"}}},
        translate,
        {**PADDED, "by": ["ids", "labels"]},
    ),
    "dpo": (text(True, key={"each": ["ids", "other"]}, targets={}), prefer, {**PADDED, "loss_terms": "samples"}),
}


def loader_of(name, batching=None, samples=8, **options):
    """Without `batching`, the loader whose every global batch is one padded batch."""
    size = {"samples": samples, "micro_batches": None if batching else 1}
    cfg = {"fields": JOBS[name][0], "batching": {**(batching or {}), "global_batch": size}, "on_error": "reject"}
    return varlen.build_loader(cfg, SAMPLES, **options)


def gradient_of(model):
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return gradient


def gradient_error(name, wrap=lambda model: model):
    """The largest difference in a gradient between the weighted micro-batches and the plain loss of one batch."""
    _, loss, batching = JOBS[name]
    model, reference, errors = wrap(Model(loss)), Model(loss), []
    steps = zip(loader_of(name, batching, 24).global_batches(), loader_of(name, None, 24, rank=0, world_size=1))
    for micro_batches, whole in islice(steps, 3):
        for batch in micro_batches:
            (model(batch) * batch.weight).backward()
        reference(whole).backward()
        errors.append((gradient_of(model) - gradient_of(reference)).abs().max().item())
    return max(errors)


def train(loader, steps, weights=None, wrap=lambda model: model):
    """Each step's loss over all ranks, and the model's weights after the last."""
    model = Model(next_token)
    model.load_state_dict(weights or model.state_dict())
    wrapped, optimizer, losses = wrap(model), torch.optim.SGD(model.parameters(), 0.5), []
    for micro_batches in islice(loader.global_batches(), steps):
        total = torch.zeros((), dtype=torch.float64)
        for batch in micro_batches:
            (loss := wrapped(batch) * batch.weight).backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if distributed.is_initialized():
            distributed.all_reduce(total)
            total /= distributed.get_world_size()
        losses.append(total.item())
    return losses, copy.deepcopy(model.state_dict())


def main(folder):
    distributed.init_process_group("gloo")
    ddp = nn.parallel.DistributedDataParallel
    results = {"errors": {name: gradient_error(name, ddp) for name in JOBS}}
    results["losses"], _ = train(loader_of("causal", PADDED), 20, wrap=ddp)
    stopped = loader_of("causal", PADDED)
    _, weights = train(stopped, 10, wrap=ddp)
    results["state"] = stopped.state_dict()
    if distributed.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
        torch.save(weights, folder / "weights.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
