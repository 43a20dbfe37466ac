"""Padding against repeat beside other samplers, packing fill, and the balance between ranks.

    VARLEN_DATA=/path/to/data python benchmarks/batching.py [--plot docs/img/batching.png]

Repeat is the share of pairs of batch-mates in one epoch that meet again in the next. Sorting gets
low padding by giving up randomness, so the two are always shown together. Nothing here is timed.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import warnings
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import torch

from varlen.loading import build_sampler

EPOCHS = 10
ROWS = 32
SETS = {  # file, longest length kept, token budget
    "Instructions": ("instruct_gpt2.npy", 1024, 8192),
    "LibriSpeech": ("librispeech_train_clean_100_frames.npy", 2500, 40_000),
}


def padding(lengths, batches):
    """The share of an epoch's steps that are padding."""
    real = sum(int(lengths[batch].sum()) for batch in batches)
    return 1 - real / sum(cost(lengths, batch) for batch in batches)


def cost(lengths, batch):
    return len(batch) * int(lengths[batch].max())


def repeat(first, second):
    """The share of pairs of batch-mates in `first` that are batch-mates in `second` too."""

    def numbers(batches):
        """The number of each sample's batch, in the order of the samples."""
        return np.repeat(np.arange(len(batches)), list(map(len, batches)))[np.argsort(np.concatenate(batches))]

    def pairs(groups):
        sizes = np.unique(groups, return_counts=True)[1]
        return (sizes * (sizes - 1)).sum()

    before, after = numbers(first), numbers(second)
    return pairs(before * len(second) + after) / max(pairs(before), 1)


def imbalance(lengths, ranks):
    """By how much the costliest rank of a step is over the step's mean, on average."""
    costs = np.array([[cost(lengths, batch) for batch in batches] for batches in ranks])
    return (costs.max(axis=0) / costs.mean(axis=0)).mean() - 1


def scores(lengths, epochs):
    """The means of padding, repeat, the number of batches, and repeat between any two epochs."""
    return (
        np.mean([padding(lengths, epoch) for epoch in epochs]),
        np.mean([repeat(*pair) for pair in pairwise(epochs)]),
        np.mean([len(epoch) for epoch in epochs]),
        np.mean([repeat(*pair) for pair in combinations(epochs, 2)]),
    )


def sampler(lengths, rank=0, world_size=1, **batching):
    recipe = {"fields": {"ids": {"kind": "text"}}, "batching": batching}
    return build_sampler(recipe, lengths, rank=rank, world_size=world_size)


def ours(lengths, **batching):
    batches = sampler(lengths, **batching)
    return [list(batches) for _ in range(EPOCHS)]


def in_rows(order):
    return [list(order[start : start + ROWS]) for start in range(0, len(order), ROWS)]


def plain_sort(lengths, epoch):
    shuffled = np.random.default_rng(epoch).permutation(len(lengths))
    return in_rows(shuffled[np.argsort(lengths[shuffled], kind="stable")].tolist())


def length_grouped(lengths, epoch):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    generator = torch.Generator().manual_seed(epoch)
    return in_rows(list(LengthGroupedSampler(ROWS, lengths=lengths.tolist(), generator=generator)))


def lhotse(lengths, epoch, budget):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([MonoCut(str(index), 0, float(length), 0) for index, length in enumerate(lengths)])
    batches = DynamicBucketingSampler(cuts, max_duration=budget, num_buckets=30, shuffle=True)
    batches.set_epoch(epoch)
    return [[int(cut.id) for cut in batch] for batch in batches]


def speechbrain(lengths, epoch, budget):
    from speechbrain.dataio.sampler import DynamicBatchSampler

    logging.getLogger("speechbrain").setLevel(logging.ERROR)
    batches = DynamicBatchSampler(lengths, budget, num_buckets=60, lengths_list=lengths.tolist(), epoch=epoch)
    return list(batches)


def peers(lengths, budget):
    """Each peer that is installed: its scores, and the limit on a batch that it was given."""
    rows, tokens = {"batch_size": ROWS}, {"max_tokens": budget}
    found = {}
    for name, limit, run in (
        ("transformers LengthGroupedSampler", rows, length_grouped),
        ("Lhotse DynamicBucketingSampler, 30 buckets", tokens, partial(lhotse, budget=budget)),
        ("SpeechBrain DynamicBatchSampler, 60 buckets", tokens, partial(speechbrain, budget=budget)),
        ("plain sort", rows, plain_sort),
    ):
        try:
            found[name] = scores(lengths, [run(lengths, epoch) for epoch in range(EPOCHS)]), limit
        except ImportError as error:
            print(f"Skipped {name}: {error}", file=sys.stderr)
    return found


def compare(title, lengths, budget, others):
    print(f"\n| {title} | Batch | Padding | Repeat | Any two epochs | Batches |\n| --- | --- | --- | --- | --- | --- |")

    def row(name, limit, figures=None, **batching):
        padded, repeated, batches, ever = figures or scores(lengths, ours(lengths, **limit, **batching))
        size = f"{limit['max_tokens']:,} steps" if "max_tokens" in limit else f"{ROWS} rows"
        print(f"| {name} | {size} | {padded:.1%} | {repeated:.1%} | {ever:.1%} | {batches:.0f} |")

    row("**varlen, default**", {"batch_size": ROWS})
    row("**varlen, default**", {"max_tokens": budget})
    row("plain shuffling", {"batch_size": ROWS}, max_padding=1)
    row("five quantile buckets", {"batch_size": ROWS}, buckets=5)
    for name, (figures, limit) in others.items():
        row(name, limit, figures)
        row("varlen at that padding", limit, max_padding=float(figures[0]))


def packing(cases):
    print("\n| Packed | Row | Fill | Repeat, 1 row a batch | Repeat, 8 rows |\n| --- | --- | --- | --- | --- |")
    for name, (lengths, width) in cases.items():
        _, repeated, rows, _ = scores(lengths, ours(lengths, pack=width, batch_size=1))
        in_eights = scores(lengths, ours(lengths, pack=width, batch_size=8))[1]
        print(f"| {name} | {width:,} | {lengths.sum() / (rows * width):.2%} | {repeated:.1%} | {in_eights:.1%} |")


def balance(sets):
    print("\n| 8 ranks | Budget | Costliest rank over the mean |\n| --- | --- | --- |")
    for title, (lengths, budget) in sets.items():
        for tokens in (budget, 4 * budget):
            ranks = [list(sampler(lengths, rank, 8, max_tokens=tokens)) for rank in range(8)]
            print(f"| {title} | {tokens:,} | {imbalance(lengths, ranks):.1%} |")


def plot(path, sets, others):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.2), layout="constrained")
    colours = {"batch_size": "tab:blue", "max_tokens": "tab:orange"}
    for axes, (title, (lengths, budget)) in zip(figure.subplots(1, len(sets), sharey=True), sets.items()):
        for key, size, label in (("batch_size", ROWS, "rows"), ("max_tokens", budget, "steps")):
            runs = [ours(lengths, **{key: size}, max_padding=float(p)) for p in np.geomspace(0.001, 0.45, 22)]
            curve = 100 * np.array([scores(lengths, epochs)[:2] for epochs in runs])
            axes.plot(*curve.T, color=colours[key], label=f"varlen, {size:,} {label} a batch")
            default = 100 * np.array(scores(lengths, ours(lengths, **{key: size}))[:2])
            axes.plot(*default, "o", color=colours[key], markerfacecolor="white")
        for (name, (figures, limit)), marker in zip(others[title].items(), "D^s*"):
            colour = colours[next(iter(limit))]
            axes.plot(*100 * np.array(figures[:2]), marker, color=colour, markersize=8, label=name.split(",")[0])
        axes.plot([], "o", color="grey", markerfacecolor="white", label="varlen's default, max_padding: 0.02")
        axes.set(title=title, xscale="log", yscale="log", xlabel="Padding")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}%")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left", frameon=False, fontsize=8)
    figure.axes[0].set_ylabel("Batch-mates that meet again next epoch")
    figure.suptitle("Lower left is better. A peer has the colour of the curve with its limit on a batch.")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, help="where to save the curves")
    path = parser.parse_args().plot
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    made_up = {
        "log-normal, median 245": (rng.lognormal(5.5, 0.6, 20_000).clip(1, 1024).astype(int), 1024),
        "uniform, 200 to 400": (rng.integers(200, 401, 10_000), 1024),
        "uniform, 100 to 600": (rng.integers(100, 601, 10_000), 1024),
        "normal, 300 ± 60": (rng.normal(300, 60, 10_000).clip(1).astype(int), 1024),
    }
    if not os.environ.get("VARLEN_DATA"):
        print("Skipped the real lengths: set VARLEN_DATA to the folder of data sets", file=sys.stderr)
        return packing(made_up)
    folder = Path(os.environ["VARLEN_DATA"]) / "lengths"

    def load(name, longest):
        lengths = np.load(folder / name)
        return lengths[lengths <= longest]

    sets = {title: (load(name, longest), budget) for title, (name, longest, budget) in SETS.items()}
    others = {title: peers(*each) for title, each in sets.items()}
    for title, each in sets.items():
        compare(title, *each, others[title])
    instructions = sets["Instructions"][0]
    real = {
        "Instructions": (instructions, 1024),
        "Instructions of 100 tokens or more": (instructions[instructions >= 100], 1024),
        "Reviews": (load("reviews_gpt2.npy", 1024), 1024),
        "LibriSpeech": (sets["LibriSpeech"][0], 8192),
    }
    packing(real | made_up)
    balance(sets)
    if path:
        plot(path, sets, others)


if __name__ == "__main__":
    main()
