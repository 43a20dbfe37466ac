"""A small generated data set for each recipe that 0.1.0 shipped. Changing one spoils its fixtures."""

import numpy as np

WORDS = [
    "the",
    "ship",
    "left",
    "harbour",
    "before",
    "dawn,",
    "unloading",
    "42",
    "crates",
    "of",
    "Größe",
    "用户",
    "tea.",
]


def datasets():
    """The samples by recipe. `RandomState` is the generator whose numbers NumPy never changes."""
    rng = np.random.RandomState(0)

    def words(count):
        return [WORDS[at] for at in rng.randint(len(WORDS), size=count)]

    def text(count):
        return " ".join(words(count))

    def clip(seconds):
        time = np.arange(int(16000 * seconds)) / 16000
        tone = np.sin(2 * np.pi * rng.randint(100, 900) * time) * np.hanning(len(time))
        return (tone + 0.05 * rng.standard_normal(len(time))).astype(np.float32)

    def stack(*shape, most=1000):
        return rng.randint(most, size=shape).astype(np.int16)

    def lengths(count, usual, *long):
        return [*rng.randint(1, usual, size=count).tolist(), *long]

    def exchanges(count):
        return [{"role": role, "content": text(6)} for _ in range(count) for role in ("user", "assistant")]

    def instructions(count, usual, *long):
        return [{"prompt": text(5), "completion": text(size)} for size in lengths(count, usual, *long)]

    return {
        "chat": [{"messages": exchanges(count)} for count in lengths(12, 4, 90, 70, 60, 50)],
        "clinic": [
            {"wav": clip(0.05 * size), "report": text(3 * size), "scan": stack(size, 3, 4), "diagnosis": size % 2}
            for size in (3, 45)
        ]
        + [{"wav": clip(0.1), "report": text(2), "scan": None, "diagnosis": 0}],
        "corpus_windows": [{"x": stack(8), "y": stack(8), "index": at} for at in range(70)],
        "ct_series": [{"image": stack(size, 3, 300, most=3)} for size in (2, 1, 3, 33, 2)],
        "instruct": instructions(20, 60, 900, 400, 300),
        "instruct_chinese": instructions(40, 30, 200),
        "logs": [{"text": text(size)} for size in lengths(140, 20, 200, 0)],
        "long_reviews": [{"text": text(size), "label": size % 4} for size in lengths(40, 150, 700, 600)],
        "masked_tokens": [{"text": text(size)} for size in lengths(60, 100, 400)],
        "mri_segmentation": [
            {"image": stack(size, 3 + size % 2, 4), "mask": stack(size, 3 + size % 2, 4, most=3)}
            for size in lengths(8, 30, 44)
        ],
        "packed_finetuning": instructions(90, 150, 900),
        "pen_strokes": [{"strokes": stack(size, 2), "label": size % 3} for size in lengths(70, 20, 300)],
        "speech_ctc": [{"audio": clip(0.2 * size), "text": "ship, ahoy"[: 3 * size]} for size in (1, 3, 2)]
        + [{"audio": clip(0.05), "text": "too long to align"}],
        "spoken_digits": [{"audio": clip(seconds), "label": 3} for seconds in (0.2, 0.9, 0.3)],
        "tagging": [{"tokens": words(size), "tags": stack(size, most=17)} for size in lengths(70, 20)],
        "translation": [{"source": text(size), "target": text(size + 2)} for size in lengths(60, 50)],
    }
