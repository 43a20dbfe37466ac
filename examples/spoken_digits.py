"""Train a small GRU to recognise spoken digits, batched by the shipped recipe `spoken_digits`.

    python examples/spoken_digits.py [FOLDER]

FOLDER, by default $VARLEN_DATA/digits, holds recordings of the Free Spoken Digit Dataset and a
manifest.jsonl with rows such as {"audio": "recordings/0_george_12.wav", "label": 0}.
"""

import argparse
import json
import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import varlen


class Recogniser(nn.Module):
    def __init__(self, features=39, width=96):
        super().__init__()
        self.gru = nn.GRU(features, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, frames, mask):
        states, _ = self.gru(frames)
        # Padding is on the right, where it reaches no real state; the mask keeps it out of the average.
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def train(rows, collate, epochs):
    model = Recogniser()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(rows, batch_size=16, shuffle=True, collate_fn=collate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * len(loader))
    for epoch in range(1, epochs + 1):
        total = 0.0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["audio"], batch["audio_mask"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch:2}  loss {total / len(loader):.3f}")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("VARLEN_DATA", "."))
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = options.folder / "digits" if (options.folder / "digits").is_dir() else options.folder
    if not (folder / "manifest.jsonl").is_file():
        parser.error(f"there is no manifest.jsonl in {folder}: give the digits' folder, or set VARLEN_DATA")

    torch.manual_seed(options.seed)
    rows = [json.loads(line) for line in (folder / "manifest.jsonl").read_text("utf-8").splitlines()]
    random.Random(options.seed).shuffle(rows)
    training, held_out = varlen.split_tail(rows, 0.2)
    model = train(training, varlen.build_collator("spoken_digits", root=folder), options.epochs)

    batch = varlen.build_collator("spoken_digits", root=folder, train=False)(held_out)
    with torch.no_grad():
        right = model(batch["audio"], batch["audio_mask"]).argmax(1) == batch["label"]
    print(f"held-out accuracy {right.float().mean():.1%} on {batch.size} clips")


if __name__ == "__main__":
    main()
