import json
import pickle
import sys

import librosa
import numpy as np
import pytest
import torch
import torchaudio

import varlen
from tests.media.media import collated, collator, noise, refused
from varlen.errors import MissingExtraError

backends = pytest.mark.parametrize("backend", ["librosa", "torchaudio"])


def reference(waveform, backend, rate=16000, n_mfcc=13, deltas=0, top_db=80, fmin=0, fmax=None, **sizes):
    """The frames as the library itself gives them."""
    sizes = {"n_fft": 400, "hop_length": 160, "n_mels": 40, **sizes}
    if backend == "librosa":
        power = librosa.feature.melspectrogram(y=waveform, sr=rate, fmin=fmin, fmax=fmax, **sizes)
        frames = librosa.feature.mfcc(S=librosa.power_to_db(power, top_db=top_db), n_mfcc=n_mfcc)
        return np.concatenate([frames, *(librosa.feature.delta(frames, order=k + 1) for k in range(deltas))]).T
    transform = torchaudio.transforms.MFCC(rate, n_mfcc, melkwargs={"f_min": fmin, "f_max": fmax, **sizes})
    transform.amplitude_to_DB.top_db = top_db
    parts = [transform(torch.from_numpy(waveform))]
    for _ in range(deltas):
        parts.append(torchaudio.functional.compute_deltas(parts[-1]))
    return torch.cat(parts).T.numpy()


def fading(length):
    """Noise that falls by 100 dB, so that the floor under the loudest value matters."""
    return noise(length) * np.geomspace(1, 1e-5, length, dtype=np.float32)


@backends
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"deltas": 1},
        {"deltas": 2, "top_db": None},
        {"deltas": 2, "top_db": 30, "n_mfcc": 1},
        {"n_fft": 511, "hop_length": 128, "n_mels": 23, "n_mfcc": 23},
        {"n_fft": 256, "hop_length": 300, "n_mels": 20, "fmin": 100, "fmax": 7000},
    ],
)
def test_frames_are_the_librarys(backend, options):
    for length in (1280, 1281, 2560, 110_000):
        waveform = fading(length)
        expected = reference(waveform, backend, **options)
        frames = collated("audio", waveform, mfcc={"backend": backend, **options})
        np.testing.assert_allclose(frames, expected, atol=2e-3)


@backends
@pytest.mark.parametrize(("name", "every"), [("digits", 5), ("speech", 1)])
def test_real_clips_match_the_library(data, backend, name, every):
    collate = collator("audio", data / name, mfcc={"backend": backend, "deltas": 2})
    paths = [json.loads(line)["audio"] for line in (data / name / "manifest.jsonl").read_text().splitlines()]
    for path, frames in zip(paths[::every], collate(paths[::every]).unpad("x"), strict=True):
        expected = reference(librosa.load(data / name / path, sr=16000)[0], backend, deltas=2)
        np.testing.assert_allclose(frames, expected, atol=2e-3)


@backends
def test_frames_do_not_depend_on_the_batch_or_the_process(backend):
    collate = collator("audio", mfcc={"backend": backend, "deltas": 2})
    quiet = fading(4001)[1:] * 1e-3
    alone = collate([quiet]).unpad("x")[0]
    assert torch.equal(collate([noise(9000), quiet.tolist()]).unpad("x")[1], alone)
    assert torch.equal(pickle.loads(pickle.dumps(collate))([quiet]).unpad("x")[0], alone)
    with torch.autocast("cpu"):
        assert torch.equal(collate([quiet]).unpad("x")[0], alone)


@backends
def test_pcm_and_floats_give_the_same_frames(backend):
    pcm = (np.sin(np.arange(4000) / 5) * 20000).astype(np.int16)
    mfcc = {"backend": backend}
    assert np.array_equal(collated("audio", pcm, mfcc=mfcc), collated("audio", pcm / 32768, mfcc=mfcc))


@backends
@pytest.mark.parametrize("normalize", [False, True])
def test_tiny_silent_and_empty_clips(backend, normalize):
    lengths = [0, 1, 10, 160, 200, 201, 320, 1279, 5000]
    collate = collator("audio", mfcc={"backend": backend, "deltas": 2, "normalize": normalize})
    for make in (noise, np.zeros):
        batch = collate([make(length) for length in lengths])
        assert batch["x_lengths"].tolist() == [0, 1, 1, 2, 2, 2, 3, 8, 32]
        assert batch["x"].shape[2] == 39
        assert batch["x"].isfinite().all()
    assert batch["x"].any() != normalize  # rounding error in silence is not blown up to unit variance


def test_normalize_is_over_the_clip():
    frames = reference(fading(8000), "librosa", deltas=1)
    expected = (frames - frames.mean(0)) / frames.std(0)
    np.testing.assert_allclose(
        collated("audio", fading(8000), mfcc={"deltas": 1, "normalize": True}), expected, atol=1e-3
    )


@backends
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_waveform_that_is_not_finite(backend, poison):
    waveform, mfcc = noise(3000), {"backend": backend, "deltas": 2, "normalize": True}
    waveform[1000] = poison
    assert np.isnan(collated("audio", (waveform, 8000), mfcc=mfcc)).any()
    refused("audio", waveform, "not_finite", "NaN", mfcc=mfcc, finite=True)


@backends
@pytest.mark.parametrize(
    ("options", "key"),
    [({"fmax": 11000}, "fmax"), ({"fmin": 4000}, "fmin"), ({"n_fft": 32}, "n_mels"), ({"n_mfcc": 41}, "n_mfcc")],
)
def test_filters_that_cannot_work_are_a_recipe_error(backend, options, key):
    with pytest.raises(varlen.RecipeError, match=f"fields.x.mfcc.{key}"):
        collator("audio", sample_rate=8000, mfcc={"backend": backend, **options})


def test_a_torchaudio_that_does_not_load_breaks_only_its_backend(monkeypatch, tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('libc10_cuda.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchaudio")
    with pytest.raises(MissingExtraError, match=r"libc10_cuda.*pip install.*backend: librosa"):
        collator("audio", mfcc={"backend": "torchaudio"})
    assert collated("audio", noise(800), mfcc={}).shape == (6, 13)


@pytest.mark.parametrize("normalize", [False, True])
def test_an_energy_crop_keeps_the_word_that_a_centre_crop_misses(data, normalize):
    path, mfcc = data / "digits/recordings/7_theo_36.wav", {"normalize": normalize}
    loudest = collated("audio", path, mfcc=mfcc)[:, 0].max()
    crops = [{"source": "noise", "max": 64, "anchor": anchor} for anchor in ("energy", "center")]
    energy, centre = (collated("audio", path, mfcc=mfcc, length=crop)[:, 0].max() for crop in crops)
    assert centre < energy == loudest


def ctc_recipe(**length):
    labels = {"kind": "sequence_label", "ctc": {"input": "x"}}
    return {"fields": {"x": {"kind": "audio", "mfcc": {}, "length": length}, "y": labels}}


def test_ctc_counts_frames_not_samples():
    collate = varlen.build_collator(ctc_recipe())
    assert list(collate([{"x": noise(319), "y": [4, 4]}, {"x": noise(320), "y": [4, 4]}]).kept) == [1]
    assert dict(collate.stats().reasons) == {"ctc": 1}


def test_audio_is_not_cut_under_a_whole_transcript():
    with pytest.raises(varlen.RecipeError):
        varlen.build_collator(ctc_recipe(source="noise", max=64))
