"""Cases that go from audio files to a batch of features."""

import functools

import numpy as np
import torch

import varlen
from benchmarks.collating import by_hand
from benchmarks.harness import Case, real_data

WHISPER = "openai/whisper-tiny"


def batches_of_files(folder, size):
    paths = sorted(real_data(folder).glob("*.wav"))
    paths = paths[:: max(len(paths) // (4 * size), 1)]
    return [tuple(map(str, paths[at : at + size])) for at in range(0, len(paths) - size + 1, size)]


def ours(keys, **field):
    collate = varlen.build_collator({"fields": {"x": {"kind": "audio", **field}}})
    return lambda paths: tuple(map(collate([{"x": path} for path in paths]).__getitem__, keys))


def close(tolerance):
    return functools.partial(torch.testing.assert_close, atol=tolerance, rtol=0, check_dtype=False)


def fbank(folder, size, rate):
    """At the files' own rate, since the two resample differently. Lhotse's cuts are made before the timing."""
    import lhotse
    from lhotse.dataset import OnTheFlyFeatures

    inputs = batches_of_files(folder, size)
    cuts = {paths: lhotse.CutSet([lhotse.Recording.from_file(path).to_cut() for path in paths]) for paths in inputs}

    def peer(batched):
        extract = OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(sampling_rate=rate)), use_batch_extract=batched)
        return lambda paths: extract(cuts[paths])

    def same(mine, theirs):
        # In a batch, Lhotse's last two frames of a clip see its padding.
        assert mine[1].tolist() == theirs[1].tolist()
        for frames, other, length in zip(mine[0], theirs[0], mine[1]):
            close(5e-3)(frames[: length - 2], other[: length - 2])

    mel = {"backend": "kaldi", "snip_edges": False, "fmax": rate / 2 - 400}
    peers = {"Lhotse, batched": peer(True), "Lhotse, clip by clip": peer(False)}
    return Case(
        ours(("x", "x_lengths"), sample_rate=rate, mel=mel), peers, inputs, dict.fromkeys(peers, 1.5), same=same
    )


def whisper():
    """Five seconds of each sentence, at 16 kHz so that neither side resamples."""
    import atexit
    import tempfile

    import librosa
    import soundfile
    from transformers import AutoFeatureExtractor

    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    paths = [f"{folder.name}/{number}.wav" for number in range(8)]
    for path, source in zip(paths, *batches_of_files("speech", 8)):
        soundfile.write(path, np.resize(librosa.load(source, sr=16000)[0], 80000), 16000)
    extractor = AutoFeatureExtractor.from_pretrained(WHISPER)

    def extract(paths):
        clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
        return extractor(clips, sampling_rate=16000, return_tensors="pt").input_features

    peers = {
        "its processor, batched": lambda paths: (extract(paths),),
        "its processor, clip by clip": lambda paths: (torch.cat([extract([path]) for path in paths]),),
    }
    mine = ours(("x",), processor=WHISPER, outputs="huggingface")
    return Case(mine, peers, [paths], dict.fromkeys(peers, 6), same=close(1e-5))


def mfcc(folder, size):
    import soundfile
    import torchaudio

    inputs = batches_of_files(folder, size)
    rate = soundfile.info(inputs[0][0]).samplerate
    transform = torchaudio.transforms.MFCC(rate, 13, melkwargs={"n_fft": 400, "hop_length": 160, "n_mels": 40})

    def convert(path):
        return transform(torch.from_numpy(soundfile.read(path, dtype="float32")[0])).T

    mine = ours(("x", "x_mask", "x_lengths"), sample_rate=rate, mfcc={"backend": "torchaudio"})
    peers = {"torchaudio": lambda paths: by_hand([{"x": path} for path in paths], convert)}
    return Case(mine, peers, inputs, same=close(5e-3))


CASES = {
    "32 digit files to fbank": lambda: fbank("digits/recordings", 32, 8000),
    "8 sentence files to fbank": lambda: fbank("speech", 8, 22050),
    "8 files of 5 s to Whisper features": whisper,
    "32 digit files to MFCC": lambda: mfcc("digits/recordings", 32),
    "8 sentence files to MFCC": lambda: mfcc("speech", 8),
}
