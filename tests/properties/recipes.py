"""Hypothesis strategies of recipes. Each is valid by construction, so a `RecipeError` is a failure."""

from typing import NamedTuple

from hypothesis import strategies as st

import varlen
from tests.properties import extensions  # noqa: F401 (it registers its policies and kind)
from tests.properties.vocabularies import ready
from varlen.testing import samples

FLOATS = ["float32", "float64", "float16", "bfloat16"]
WHOLE = ["int64", "int32", "int16"]
NARROW = ["int8", "uint8", "bool"]
POLICIES = ["pad", "crop", "window", "subsample", "reject", "every_other", "scatter", "sample"]
RANDOM = ["window", "scatter", "sample"]
MFCC = {"n_mfcc": 3, "n_fft": 64, "hop_length": 16, "n_mels": 6}
MEL = {"n_fft": 64, "hop_length": 16, "n_mels": 6}
FAMILIES = ["arrays", "audio", "images", "tokens", "language", "packed", "mixed"]
SEVERAL_ROWS = ["split", "each"]
OTHER_LAYOUTS = ["pictures", "tiles", "concat", "static", "sampled"]


class Case(NamedTuple):
    """A recipe as a dict, and the keyword arguments that go with it."""

    cfg: dict
    tokenizers: dict
    train: bool = True
    transformed: tuple = ()

    @property
    def options(self):
        return {
            "tokenizer": {field: ready(name) for field, name in self.tokenizers.items()},
            "transforms": dict.fromkeys(self.transformed, reverse),
            "train": self.train,
        }

    def only(self, name):
        """The same with the options of one field alone."""
        tokenizers = {field: each for field, each in self.tokenizers.items() if field == name}
        return self._replace(
            tokenizers=tokenizers, transformed=tuple(each for each in self.transformed if each == name)
        )

    def build(self, **top):
        """The collator, and a strategy of its samples."""
        recipe = varlen.load_recipe({**self.cfg, **top})
        return varlen.build_collator(recipe, **self.options), samples(recipe, **self.options)


def reverse(array):
    array[...] = array[::-1].copy()  # in place, which must not reach the sample
    return array


class _Writer:
    """Writes one recipe. The first of any choices is the plainest, which is where Hypothesis shrinks to."""

    def __init__(self, draw, pack, family):
        self.draw, self.pack, self.family = draw, pack, family
        self.fields, self.tokenizers = {}, {}

    def pick(self, *options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def sometimes(self, one_in=3):
        return self.draw(st.integers(1, one_in)) == one_in

    def maybe(self, into, one_in=3, **choices):
        for key, options in choices.items():
            if self.sometimes(one_in):
                into[key] = self.pick(*options)

    def leader(self, name, kind, language=False):
        field = self.fields[name] = {"kind": kind, "pad": {}, "length": {}, "outputs": {}}
        specials = self.text(name, field, language) if kind in ("text", "sequence_label") else self.numbers(field)
        if self.family == "each" and name == "x":
            self.alternatives(name, field)
        self.length(name, field, specials)
        if language:
            self.targets(name, field)
        self.maybe(field, 4, optional=[True])
        if not self.pack:
            self.maybe(field["pad"], side=["left"], multiple_of=[2, 4, 8])
            if most := field["length"].get("max"):
                self.maybe(field["pad"], 4, to=["max", [2, most], [1, 3, 6, most + 3]])
        self.extras(name, field)
        for number in range(self.pick(0, 1, 0, 1, 2)):
            self.follower(f"{name}_follower{number}", name)

    def follower(self, name, leader):
        kind = self.pick("sequence_label", "array", "text", "image", "audio")
        if self.fields[leader]["kind"] == "image" and self.sometimes(2):
            kind = "image"
        field = self.fields[name] = {"kind": kind, "follows": leader, "pad": {}, "outputs": {}}
        if self.family == "each" and leader == "x":
            field["key"] = self.each(name)
        if kind in ("text", "sequence_label"):
            self.maybe(field, 4, dtype=[*WHOLE, "float32"], out_axis=[0])
            self.maybe(field["pad"], value=[-1, 7])
            self.maybe(field, 4, **({"classes": [["B", "I", "O"]]} if kind != "text" else {"vocab_size": [9]}))
        else:
            self.numbers(field)
            for key in ("crop_or_pad", "plane", "orient"):
                field.pop(key, None)
        self.maybe(field, 4, optional=[True])
        if self.sometimes():
            self.extras(name, field)

    def each(self, name):
        return {"each": f"{name}_list" if self.counted else [f"{name}_a", f"{name}_b"]}

    def alternatives(self, name, field):
        self.counted = self.sometimes(2)
        if "parts" in field:
            self.pick(*reversed(field["parts"]))["key"] = self.each(name)
        elif "pair" in field:
            field["pair"][self.pick(1, 0)] = self.each(name)
        else:
            field["key"] = self.each(name)

    def spans(self, name, field):
        """Followers that are given as spans, and the outputs that tell where a token came from."""
        has_text = name in self.tokenizers or "tokenizer" in field
        if field["kind"] != "text" or not has_text or "chat" in field or not isinstance(field["outputs"], dict):
            return
        if self.sometimes(4) and "parts" not in field and "pair" not in field:
            field["outputs"]["word_ids"] = f"{name}.word_ids"
        elif self.sometimes(2):
            field["outputs"]["offsets"] = f"{name}.offsets"
            if "parts" not in field and self.family == "split":
                self.fields["answer"] = {"kind": "span", "follows": name, "edge": self.pick("both", "start", "end")}
                classes = self.pick(["O", "B-X", "I-X"], ["X", "O"], ["O", "B-X", "I-X", "E-X", "S-X"])
                self.fields["entities"] = {"kind": "sequence_label", "follows": name, "spans": True, "classes": classes}

    def numbers(self, field):
        kind = field["kind"]
        self.maybe(field, 2, dtype=FLOATS + WHOLE + NARROW)
        dtype = field.get("dtype", "float32")
        if kind == "audio" and dtype in FLOATS and self.sometimes():
            field.update(sample_rate=8000, mfcc={**MFCC, "deltas": self.pick(0, 2), "normalize": self.sometimes()})
        elif kind == "audio" and dtype in FLOATS:
            self.maybe(field, 6, input_rate=[8000])
            if self.sometimes(4):
                field.update(sample_rate=8000, mel={**MEL, "backend": self.pick("hifigan", "kaldi")})
            self.maybe(field, 6, channel=[0, 1])
        if not field.keys() & {"mfcc", "mel", "channel"}:
            shapes = {"image": [[2, 3], [2, 3, 2]], "audio": [[2]]}.get(kind, [[2], [1, 3]])
            self.maybe(field, 4, axis=[1, -1], shape=shapes)
        self.maybe(field, 4, out_axis=[0, -1] if "channel" in field else [0, -1, 2], finite=[True])
        pads = [-1024, 0.1, float("nan"), float("-inf")] if dtype in FLOATS else [1] if dtype in NARROW else [-100]
        self.maybe(field["pad"], value=pads)
        if kind == "image":
            self.maybe(field, crop_or_pad=[[2, 3], [4, 1], [3, 3]])
            self.maybe(field, plane=[{"policy": "window"} if "crop_or_pad" in field else {"multiple_of": 4}])
            if "shape" not in field:
                self.maybe(field, 5, channels=[1, 2], channels_last=[True], orient=["RAS", "ILP"])
            if dtype in FLOATS:
                self.maybe(field, 4, intensity=[[-5, 20], "standardize"], normalize=[{"mean": 1, "std": 2}])
            else:
                self.maybe(field, 4, classes=[["a", "b"]])
        return 0

    def text(self, name, field, language):
        """Gives the most special tokens that a sample can get."""
        forms = ["plain", "parts", "parts", "chat", "pair"] if language else ["plain"]
        form = self.pick(*forms)
        names = ["bytes", "wordpiece", "roberta", "gpt", *([] if form == "pair" else [None, "alphabet"])]
        tokenizer = self.pick(*(["bytes_chat", "chatty", "chatml"] if form == "chat" else names))
        if tokenizer in ("bytes", "bytes_chat", "alphabet"):
            field["tokenizer"] = {"alphabet": "ab Q:A"} if tokenizer == "alphabet" else tokenizer
        elif tokenizer:
            self.tokenizers[name] = tokenizer
        own = [] if tokenizer in (None, "alphabet") else [True, False]
        self.maybe(field, bos=[*own, 1], eos=[*own, *(["if_complete"] if own else []), 2])
        self.maybe(field, 4, dtype=WHOLE, out_axis=[0, -1])
        if tokenizer is None:
            self.maybe(field["pad"], value=[2, -1])
            self.maybe(field, 4, vocab_size=[5, 300])
        if form == "parts":
            templates = ["{}", "Q: {} A:", " {}"] if tokenizer else ["{}"]
            field["parts"] = [
                {"key": f"{name}_part{at}", "template": self.pick(*templates), "learn": learn}
                for at, learn in enumerate(self.pick([False, True], [True], [False, True, False], [True, False, True]))
            ]
            self.maybe(field["parts"][0], 6, optional=[len(field["parts"]) > 1])
        elif form != "plain":
            field[form] = form == "chat" or [f"{name}_first", f"{name}_second"]
        if form == "chat" and self.sometimes(3):
            field["parts"] = [
                {"key": f"{name}_prompt", "learn": self.sometimes(3)},
                {"key": f"{name}_completion", "learn": True},
            ]
        return 4 if form == "pair" else 2

    def length(self, name, field, specials):
        length, policy = field["length"], self.pick(*POLICIES)
        if name == "x" and self.family == "split":
            policy = "split"
        if name == "x" and self.family == "each" and "key" not in field and policy in RANDOM:
            policy = "crop"  # alternatives that share steps cannot draw
        room = self.draw(st.integers(1, 9)) + (self.pick(0, 12, 30) if "chat" in field or "parts" in field else 0)
        if policy != "pad" or self.sometimes(2):
            length["max"] = room + specials
            if isinstance(self.pack, int):
                length["max"] = min(length["max"], self.pack)
                room = length["max"] - specials
        self.maybe(length, 5, min=[1, min(room, 3)])
        if policy == "pad":
            return
        length["source"] = {"crop": "noise", "reject": "outlier"}.get(policy) or self.pick("noise", "outlier")
        if policy not in ("crop", "reject") or self.sometimes():
            length["policy"] = policy
        if policy == "crop":
            self.maybe(length, 2, anchor=["head", "tail", *["energy"] * 3 * (field["kind"] == "audio")])
        if policy == "split":
            self.maybe(length, 2, overlap=[min(room - 1, 1), (room - 1) // 2])
            self.maybe(length, 4, **({} if "pair" in field else {"keep_first": [(room - 1) // 2]}))
        if policy in ("reject", "split") or "pair" in field:
            return
        self.maybe(length, 4, keep_first=[room // 2, min(room // 2, 1)], keep_last=[(room + 1) // 2, 1])
        if "chat" in field and self.sometimes(2):
            length["cut_first"] = "turns"
        elif "parts" in field:
            self.maybe(
                length, cut_first=[part["key"] for part in field["parts"] if isinstance(part["key"], str)] or [None]
            )
        elif "chat" not in field and "key" not in field:
            self.maybe(length, 4, protect=[f"{name}_protected"])

    def targets(self, name, field):
        learns = [part["learn"] for part in field.get("parts", ())]
        if (
            self.sometimes(8)
            and not self.pack
            and "pair" not in field
            and learns != [True]
            and self.family not in SEVERAL_ROWS
        ):
            field["generate"] = True
            field["length"].pop("cut_first", None)
        if self.sometimes(6):
            return
        targets = field["targets"] = {"objective": self.pick("causal", "causal", "masked")}
        if targets["objective"] == "causal":
            self.maybe(targets, 2, shift=[True])
        else:
            self.maybe(targets, rate=[0.5, 1.0, 0.01])
            if self.tokenizers.get(name) == "gpt" or not (name in self.tokenizers or field.get("tokenizer") == "bytes"):
                targets["mask_id"] = 4
            if name not in self.tokenizers and "tokenizer" not in field:
                field.setdefault("vocab_size", 50)
        self.maybe(targets, if_none=["keep", "raise"])
        if field["length"].get("policy") in RANDOM and ("chat" in field or not all(learns)):
            targets["if_none"] = "keep"

    def extras(self, name, field):
        targets = field.get("targets", {})
        causal = "pair" not in field and targets.get("objective") != "masked"
        fit = not targets.get("shift") and field.get("out_axis") != 0 and (causal or not self.pack)
        if name == "x" and field["kind"] == "text" and fit and self.sometimes(4):
            field["outputs"] = "huggingface"
            return
        possible = ["mask", "lengths", "padding_mask", "positions", "segments", "attention"]
        possible += ["token_types"] * ("pair" in field) + ["pixel_mask"] * (field["kind"] == "image")
        possible += ["cu_seqlens", "max_seqlen", "seq_idx"] * bool(self.pack) + ["targets"] * bool(targets)
        possible += ["shift_labels"] * (targets.get("objective") == "causal")
        possible += ["learned"] * (
            field["kind"] == "text" and "follows" not in field and targets.get("objective") != "masked"
        )
        possible += ["decoder_inputs"] * (field["kind"] == "sequence_label" and not self.pack and "dtype" not in field)
        chosen = self.pick([], possible, possible[2::2], possible[3::2])
        field["outputs"] = {extra: f"{name}.{extra}" for extra in chosen}
        if self.sometimes(5):
            field["outputs"][self.pick("mask", "lengths", *["targets"] * bool(targets))] = None
        if "attention" in chosen:
            field["attention"] = {"causal": self.sometimes(2), "form": self.pick("bool", "additive")}
        if "decoder_inputs" in chosen:
            field["decoder_start"] = 1
            self.maybe(field, decoder_pad=[3])

    def learned_only(self, leader):
        if self.fields[leader].get("targets", {}).get("objective") == "causal" and self.sometimes(4):
            self.fields["advantages"] = {"kind": "array", "follows": leader, "follow_only": "learned"}

    def pictures(self):
        field = self.fields["x"] = {"kind": "picture"}
        self.maybe(field, channels=[1], normalize=[{"mean": 0.5, "std": 0.25}], optional=[True])
        if self.sometimes(4):
            field.update(patches=2, length={"max": self.pick(4, 9)})
            return {"pack": self.pick(None, 9, "flat")}
        sizes = [{"max_pixels": 6}, {"max_pixels": 40, "multiple_of": 2}, {"buckets": [[4, 6], [4, 4]]}]
        field.update(self.pick({}, {"crop_or_pad": [2, 3]}, *({"size": size} for size in sizes)))
        if "crop_or_pad" in field or "buckets" in field.get("size", ()):
            self.maybe(field, 2, plane=[{"policy": "window"}])
        if self.sometimes(2):
            self.fields["mask"] = {"kind": "picture", "follows": "x", "classes": ["a", "b"]}
        return {}

    def tiles(self):
        plane = {"policy": "split", "overlap": self.pick(0, 1)}
        field = self.fields["x"] = {"kind": "image", "crop_or_pad": self.pick([2, 3], [3, 3]), "plane": plane}
        self.maybe(field, 2, length=[{"policy": "split", "max": 4, "overlap": 1}], channels=[1, 2])
        if self.sometimes(2):
            self.fields["mask"] = {"kind": "image", "follows": "x", "classes": ["a", "b"]}
        return {}

    def plain_text(self):
        """A text with causal targets, and at times its tags."""
        field = self.fields["x"] = {"kind": "text", "targets": {"shift": self.sometimes(2)}}
        self.maybe(field, tokenizer=["bytes"], bos=[1], eos=[2])
        field["length"] = {"source": "noise", "max": 9, "policy": self.pick("crop", "window", "sample")}
        self.maybe(field, 2, outputs=[{"positions": "positions", "shift_labels": "next"}])
        if self.sometimes():
            self.fields["tags"] = {"kind": "sequence_label", "follows": "x"}
        return field

    def concat(self):
        field = self.plain_text()
        if self.sometimes(2):
            del field["length"]
        return {"pack": self.pick(4, 7, 16), "packing": "concat", "isolate": not self.sometimes(2)}

    def static(self):
        field, pack = self.plain_text(), self.pick(None, 12, "flat")
        field["pad"] = {} if pack else {"to": [4, 9], "side": self.pick("right", "left")}
        self.maybe(self.fields, y=[{"kind": "label"}])
        return {"pack": pack, "static_shapes": True, **({"max_tokens": 64} if pack == "flat" else {"batch_size": 6})}

    def sampled(self):
        self.plain_text()["key"] = {"each": "texts", "sample": self.pick(1, 2)}
        self.fields.pop("tags", None)
        self.maybe(self.fields, 2, reward=[{"kind": "label", "follows": "x", "key": {"each": "rewards"}}])
        return {"pack": self.pick(None, "flat")}

    def transcript(self, frames):
        length = self.fields[frames]["length"]
        if length.get("source") != "noise" and length.get("policy") in (None, "reject"):
            ctc = {"input": frames, "subsampling": self.pick(1, 2), "blank": self.pick(0, 3)}
            self.fields["transcript"] = field = {"kind": "sequence_label", "ctc": ctc}
            self.maybe(field, tokenizer=[{"alphabet": "ab"}], optional=[True])

    def singles(self):
        if self.sometimes():
            self.fields["y"] = field = {"kind": "label"}
            self.maybe(field, dtype=FLOATS + WHOLE + NARROW, optional=[True])
            self.maybe(field, 4, **self.pick({"classes": [["no", "yes"]]}, {"shape": [[2]]}))
            self.maybe(field, 2, **({"multi": [True]} if "classes" in field else {}))
        if self.sometimes(4):
            self.fields["note"] = {"kind": "meta", "optional": self.sometimes()}


@st.composite
def cases(draw, family=None):
    family = family or draw(st.sampled_from(FAMILIES))
    packs = {"packed": [8, "flat", 13, 40], "split": [None, None, 13, "flat"], "each": [None, None, None, "flat"]}
    writer = _Writer(draw, draw(st.sampled_from(packs.get(family, [None]))), family)
    if family in OTHER_LAYOUTS:
        batching = getattr(writer, family)()
        cfg = {"fields": writer.fields, "warn_drop_rate": None, "batching": batching}
        return Case(cfg, {}, train=not writer.sometimes(5))
    every = ["text", "array", "audio", "image", "sequence_label", "backwards"]
    kinds = {
        "arrays": ["array", "array", "backwards"],
        "audio": ["audio"],
        "images": ["image"],
        "tokens": ["text", "sequence_label"],
        "language": ["text"],
        **dict.fromkeys(["packed", *SEVERAL_ROWS], ["text"] * 4 + every),
    }.get(family, every)
    kind = writer.pick(*kinds)
    writer.leader("x", kind, language=kind == "text" and family in ("language", "packed", *SEVERAL_ROWS))
    if family in SEVERAL_ROWS:
        writer.spans("x", writer.fields["x"])
    if family == "mixed" or (family in SEVERAL_ROWS and not writer.pack and writer.sometimes()):
        writer.leader("z", writer.pick(*every))
    if family == "audio" and writer.sometimes(2):
        writer.transcript("x")
    if family in ("language", "packed"):
        writer.learned_only("x")
    writer.singles()
    cfg = {"fields": writer.fields, "warn_drop_rate": None, "seed": writer.pick(0, 1)}
    if writer.pack:
        cfg["batching"] = {"pack": writer.pack}
    transformed = ("x",) if kind in ("array", "image") and writer.sometimes(5) else ()
    return Case(cfg, writer.tokenizers, train=not writer.sometimes(5), transformed=transformed)
