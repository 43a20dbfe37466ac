"""Generated data for the demo: made-up reports, tones that glide like speech, and head-like phantoms."""

from __future__ import annotations

import json
import wave
from pathlib import Path

import numpy as np

from varlen._util.extras import require
from varlen.recipe.schema import Recipe

_SAMPLES = 24
_RATE = 16000
_SENTENCES = (
    "No acute change.",
    "Mild swelling on the left.",
    "A small lesion, 4 mm wide.",
    "Ventricles are normal.",
    "Compared with last year's scan.",
    "Follow up in six months.",
)
# Each sample's length as a share of the recipe's maximum. The first batch shows padding, cuts and a gap.
_OPENING = ((0.12, 0.45, 0.6), (0.5, 1.3, 1.0), (1.25, 0.7, 0), (0.3, 0.9, 1.4))


def write_clinic(folder: Path, recipe: Recipe) -> Path:
    """Write samples for the recipe `clinic`, and return their manifest."""
    nibabel = require("nibabel", "image", "The demo")
    draw = np.random.default_rng(0)
    most = [recipe.fields[name].length.max or 64 for name in ("report", "speech", "scan")]
    rows = []
    for at, shares in enumerate([*_OPENING, *draw.uniform(0.2, 1.15, (_SAMPLES - len(_OPENING), 3))]):
        characters, frames, slices = (int(share * limit) for share, limit in zip(shares, most))
        text = " ".join(np.resize(draw.permutation(_SENTENCES), characters // 25 + 1))
        row = {"report": text, "wav": f"{at}.wav", "diagnosis": int(draw.integers(2))}
        with wave.open(str(folder / f"{at}.wav"), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes((_voice(frames * _RATE // 100, draw) * 32767).astype("<i2").tobytes())
        if slices and at % 7 != 6:
            row["scan"] = f"{at}.nii.gz"
            nibabel.save(nibabel.Nifti1Image(_phantom(slices, draw), np.eye(4)), folder / f"{at}.nii.gz")
        rows.append(json.dumps(row) + "\n")
    (folder / "manifest.jsonl").write_text("".join(rows), encoding="utf-8")
    return folder / "manifest.jsonl"


def _voice(samples: int, draw: np.random.Generator) -> np.ndarray:
    time = np.arange(samples) / _RATE
    pitch = draw.uniform(110, 220) * (1 + 0.25 * np.sin(2 * np.pi * draw.uniform(0.5, 1.5) * time))
    phase = 2 * np.pi * np.cumsum(pitch) / _RATE
    formant = 1200 + 800 * np.sin(2 * np.pi * draw.uniform(1, 3) * time)
    tone = sum(np.sin(k * phase) * np.exp(-(((k * pitch - formant) / 500) ** 2)) for k in range(1, 20))
    syllables = np.sin(np.pi * draw.uniform(2.5, 4) * time) ** 4
    return 0.08 * tone * syllables + draw.normal(0, 0.002, samples)


def _phantom(slices: int, draw: np.random.Generator) -> np.ndarray:
    """A skull, a brain and a lesion in Hounsfield units, slices last as NIfTI has them."""
    y, x, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in (48, 48, slices)), indexing="ij")
    radius = np.sqrt((y / 0.92) ** 2 + (x / 0.78) ** 2 + (z / 1.15) ** 2)
    spot = np.hypot(np.hypot(y - draw.uniform(-0.3, 0.3), x - draw.uniform(-0.3, 0.3)), z / 2) < 0.22
    values = np.select([spot, radius < 0.85, radius < 1], [400, 40, 900], -1000)
    return (values + draw.normal(0, 15, values.shape)).astype(np.int16)
