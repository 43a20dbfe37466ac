"""Cases that build one batch from samples in memory."""

import functools
import json

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import varlen
from benchmarks.harness import Case, assert_equal, real_data

HAND = "by hand"
GPT2 = "openai-community/gpt2"


def by_hand(samples, convert=None):
    """`pad_sequence`, lengths and a mask, as quick as they can be written."""
    tensors = [sample["x"] for sample in samples]
    tensors = list(map(convert, tensors)) if convert else tensors
    padded = pad_sequence(tensors, batch_first=True)
    lengths = torch.tensor([tensor.shape[0] for tensor in tensors])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None], lengths


def ours(kind, keys=("x", "x_mask", "x_lengths"), options=None, **field):
    collate = varlen.build_collator({"fields": {"x": {"kind": kind, **field}}}, **(options or {}))
    return lambda samples: tuple(map(collate(samples).__getitem__, keys))


def one_copy(collate, inputs):
    """The limit: one plain copy of each batch's output."""
    outputs = {id(each): [tensor.numpy() for tensor in collate(each)] for each in inputs}
    return lambda each: [array.copy() for array in outputs[id(each)]]


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(GPT2, pad_token="!")  # id 0, which pad_sequence pads with


def transformers_peer():
    from transformers import DataCollatorWithPadding

    collate = DataCollatorWithPadding(tokenizer())
    return lambda samples: tuple(collate([{"input_ids": sample["x"]} for sample in samples]).values())


def speechbrain_peer(convert=None):
    from speechbrain.dataio.batch import PaddedBatch

    def collate(samples):
        return (PaddedBatch([{"x": convert(each["x"])} for each in samples] if convert else samples).x.data,)

    return collate


def monai_peer(convert=torch.as_tensor):
    from monai.data import pad_list_data_collate

    def collate(samples):  # MONAI pads every axis behind a first one of channels
        return (pad_list_data_collate([{"x": convert(each["x"])[None]} for each in samples], "end")["x"][:, 0],)

    return collate


def id_batches(size, form, count=8):
    """Batches with the real instructions' lengths, up to 1,024, and generated ids."""
    rng = np.random.default_rng(0)
    lengths = np.load(real_data("lengths/instruct_gpt2.npy"))
    lengths = lengths[lengths <= 1024][: size * count].reshape(count, size)
    return [[{"x": form(rng.integers(1, 50257, length))} for length in batch] for batch in lengths]


def ids(size, form, convert, floors):
    inputs, collate = id_batches(size, form, 8 if size > 8 else 64), ours("text")
    peers = {HAND: functools.partial(by_hand, convert=convert), "transformers": transformers_peer()}
    peers |= {"SpeechBrain": speechbrain_peer(convert), "MONAI": monai_peer()}
    return Case(collate, peers, inputs, floors, one_copy(collate, inputs))


def random_batches(count, size, least, most, *step):
    rng = torch.Generator().manual_seed(0)
    lengths = torch.randint(least, most + 1, (count, size), generator=rng).tolist()
    return [[{"x": torch.randn(length, *step, generator=rng)} for length in batch] for batch in lengths]


def dense(kind, inputs, floor):
    collate = ours(kind)
    peers = {HAND: by_hand, "SpeechBrain": speechbrain_peer(), "MONAI": monai_peer()}
    return Case(collate, peers, inputs, {HAND: floor}, one_copy(collate, inputs))


def through_a_worker(kind, batches, convert, floors, repeats):
    """Whole passes over a persistent worker, so that the time includes the way back to the main process."""
    samples = [sample for batch in batches for sample in batch]

    def passes(collate, unpack):
        order = np.arange(len(samples)).reshape(len(batches), -1).tolist() * repeats
        loader = DataLoader(samples, batch_sampler=order, collate_fn=collate, num_workers=1, persistent_workers=True)

        def one_pass(_):
            for batch in loader:  # noqa: B007 (the last is compared)
                pass
            return unpack(batch)

        return one_pass

    mine = passes(varlen.build_collator({"fields": {"x": {"kind": kind}}}), varlen.Batch.astuple)
    peer = passes(functools.partial(by_hand, convert=convert), tuple)
    return Case(mine, {HAND: peer}, [None], floors, per_call=len(batches) * repeats)


def cuts_with_followers(policy):
    most = 128
    fields = {"x": {"kind": "text", "length": {"source": "noise", "policy": policy, "max": most}}}
    collate = varlen.build_collator({"fields": {**fields, "y": {"kind": "sequence_label", "follows": "x"}}})
    inputs = [[{"x": each["x"], "y": each["x"] + 1} for each in batch] for batch in id_batches(128, np.asarray)]
    rng = np.random.default_rng(0)

    def peer(samples):
        spare = np.array([max(len(sample["x"]) - most, 0) for sample in samples])
        starts = (spare // 2 if policy == "crop" else rng.integers(spare + 1)).tolist()
        cut = [{key: each[key][start : start + most] for key in "xy"} for each, start in zip(samples, starts)]
        tags = pad_sequence([torch.from_numpy(each["y"]) for each in cut], batch_first=True, padding_value=-100)
        return (*by_hand(cut, torch.from_numpy), tags)

    def same_but_for_the_draw(mine, theirs):
        assert_equal(mine[1:3], theirs[1:3])
        assert all(torch.equal(torch.where(mask, x + 1, -100), y) for x, mask, _, y in (mine, theirs))

    same = None if policy == "crop" else same_but_for_the_draw
    return Case(lambda samples: collate(samples).astuple(), {HAND: peer}, inputs, same=same)


def strings():
    lines = real_data("reviews/data.jsonl").read_text(encoding="utf-8").splitlines()[:512]
    texts = [json.loads(line)["text"] for line in lines]
    length = {"source": "outlier", "policy": "crop", "anchor": "head", "max": 512}
    collate = ours("text", ("x", "x_mask"), {"tokenizer": tokenizer()}, length=length)

    def peer(batch):
        return tuple(tokenizer()(batch, padding=True, truncation=True, max_length=512, return_tensors="pt").values())

    return Case(collate, {"the tokenizer's own call": peer}, [texts[at : at + 128] for at in range(0, 512, 128)])


def mfcc(folder, size):
    import librosa
    import torchaudio

    paths = sorted(path for path in real_data(folder).iterdir() if path.suffix in (".wav", ".flac"))
    clips = [librosa.load(path, sr=16000)[0] for path in paths[:: max(len(paths) // (4 * size), 1)]]
    inputs = [[{"x": clip} for clip in clips[at : at + size]] for at in range(0, len(clips) - size + 1, size)]
    sizes = {"n_fft": 400, "hop_length": 160, "n_mels": 40}
    # Set as librosa is, so that one output can be compared with both.
    like_librosa = {**sizes, "norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"}
    transform = torchaudio.transforms.MFCC(16000, 13, melkwargs=like_librosa)
    features = {
        "torchaudio": lambda clip: transform(torch.from_numpy(clip)).T,
        "librosa": lambda clip: torch.from_numpy(librosa.feature.mfcc(y=clip, sr=16000, n_mfcc=13, **sizes).T),
    }

    def close(mine, theirs):
        torch.testing.assert_close(mine, theirs, atol=5e-3, rtol=0)

    peers = {name: functools.partial(by_hand, convert=convert) for name, convert in features.items()}
    return Case(ours("audio", mfcc={}), peers, inputs, dict.fromkeys(peers, 1.5), same=close)


def frames():
    return random_batches(4, 128, 64, 256, 39)


def stacks():
    return random_batches(2, 8, 12, 48, 224, 224)


CASES = {
    "128 id lists": lambda: ids(128, np.ndarray.tolist, torch.tensor, {HAND: 8, "transformers": 35}),
    "128 id arrays": lambda: ids(128, np.asarray, torch.from_numpy, {HAND: 4}),
    "128 id tensors": lambda: ids(128, torch.tensor, None, {HAND: 2.5}),
    "8 id arrays": lambda: ids(8, np.asarray, torch.from_numpy, {HAND: 1.5}),
    "128 × [64..256, 39] frames": lambda: dense("audio", frames(), 1.5),
    "8 × [12..48, 224, 224] stacks": lambda: dense("image", stacks(), 1.2),
    "32 id arrays through a worker": lambda: through_a_worker(
        "text", id_batches(32, np.asarray, 64), torch.from_numpy, {HAND: 4}, 4
    ),
    "8 stacks through a worker": lambda: through_a_worker("image", stacks(), None, {}, 3),
    "32 spoken digits to MFCC": lambda: mfcc("digits/recordings", 32),
    "8 sentences to MFCC": lambda: mfcc("speech", 8),
    "128 crops with followers": lambda: cuts_with_followers("crop"),
    "128 windows with followers": lambda: cuts_with_followers("window"),
    "128 strings through a tokenizer": strings,
}
