"""How a batch's time grows with its size and its length, and how much memory it takes beside its output.

python -m benchmarks.scaling
"""

import timeit
import tracemalloc

import numpy as np
import torch

import varlen

WORK = {  # kind, container, samples, mean length, step
    "id lists": ("text", np.ndarray.tolist, 128, 170, ()),
    "id arrays": ("text", np.asarray, 128, 170, ()),
    "frames": ("audio", torch.from_numpy, 128, 160, (39,)),
    "stacks": ("image", torch.from_numpy, 8, 30, (112, 112)),
}


def samples_of(kind, form, size, length, step):
    lengths = np.random.default_rng(0).integers(length // 2, length * 3 // 2, size)
    return [form(np.ones((each, *step), np.int64 if kind == "text" else np.float32)) for each in lengths]


def seconds(work):
    return np.median(timeit.repeat(work, number=1, repeat=15))


def peak_over_output(collate, samples):
    """NumPy's allocations are traced, and every output and temporary of these paths is NumPy's."""
    collate(samples)
    tracemalloc.start()
    output = sum(tensor.nbytes for tensor in collate(samples).values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / output


def main():
    torch.set_num_threads(1)
    print("| Work | Time at 10× the batch | at 10× the length | One copy, likewise | Peak memory / output |")
    print("| --- | --- | --- | --- | --- |")
    for name, (kind, form, size, length, step) in WORK.items():
        collate = varlen.build_collator({"fields": {"x": {"kind": kind}}})
        times, copies = [], []
        for sizes in ((size, length), (10 * size, length), (size, 10 * length)):
            samples = samples_of(kind, form, *sizes, step)
            times.append(seconds(lambda: collate(samples)))  # noqa: B023
            copies.append(seconds(collate(samples)["x"].numpy().copy))
        peak = peak_over_output(collate, samples_of(kind, form, size, length, step))
        growth = [f"{each[at] / each[0]:.1f}×" for each in (times, copies) for at in (1, 2)]
        print(f"| {name} | {growth[0]} | {growth[1]} | {growth[2]}, {growth[3]} | {peak:.2f} |")


if __name__ == "__main__":
    main()
