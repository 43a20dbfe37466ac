"""The typed, frozen form of a recipe. Parsing, the JSON Schema and the reference all follow it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from varlen.recipe.batching import Batching
from varlen.recipe.options import FrozenMap, option

VERSION = 1

Dtype = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
Extra = Literal[
    "mask",
    "lengths",
    "targets",
    "padding_mask",
    "positions",
    "segments",
    "token_types",
    "attention",
    "cu_seqlens",
    "max_seqlen",
    "pixel_mask",
    "decoder_inputs",
]
Key = str | int


@dataclass(frozen=True)
class Length:
    source: Literal["noise", "task", "outlier"] = option("Why lengths differ; it picks the policy.", "task")
    policy: str | None = option("What happens to a sample over max, instead of the source's default.", None)
    max: int | None = option("The widest output, special tokens and rounding included.", None, least=1)
    min: int = option("Samples with fewer steps, special tokens aside, are rejected.", 0)
    anchor: Literal["center", "head", "tail", "energy"] = option("The stretch that a crop keeps.", "center")
    keep_first: int = option("Steps at the start that always survive a cut.", 0)
    keep_last: int = option("Steps at the end that always survive a cut.", 0)
    protect: Key | None = option("The sample's key of one boolean a step: true steps survive a cut.", None)
    cut_first: Key | None = option("The part that loses tokens first, from the start of its value.", None)

    @property
    def chosen(self) -> str:
        """The policy in force: the one written, or the source's default."""
        return self.policy or {"noise": "crop", "task": "pad", "outlier": "reject"}[self.source]

    @property
    def cuts(self) -> bool:
        """Whether the policy can shorten a sample."""
        return self.chosen not in ("pad", "reject")


@dataclass(frozen=True)
class Pad:
    side: Literal["right", "left"] = option("The side on which padding goes.", "right")
    value: bool | int | float | None = option("What fills the padding.", None, least=-float("inf"), most=float("inf"))
    to: Literal["longest", "max"] | tuple[int, ...] = option(
        "The width: the batch's longest, length.max, or the smallest of a list that fits.", "longest", least=1
    )
    multiple_of: int = option("Round the width up to a multiple of this, never past length.max.", 1, least=1)


@dataclass(frozen=True)
class Tokenizer:
    alphabet: str | None = option("One token for each of these characters, from id 1.", None)
    tiktoken: str | None = option("The name of a tiktoken encoding.", None)


@dataclass(frozen=True)
class Part:
    key: Key = option("Where the part's text or ids are in the sample.")
    template: str = option("Literal text around the value, which goes where {} stands.", "{}")
    learn: bool = option("Whether the part's tokens are targets.", True)


@dataclass(frozen=True)
class Targets:
    objective: Literal["causal", "masked"] = option("Next-token or masked-token targets.", "causal")
    shift: bool = option("Give ids[:-1] as inputs and ids[1:] as targets.", False)
    if_none: Literal["reject", "keep", "raise"] = option("For a sample with nothing to learn.", "reject")
    rate: float = option("The share of tokens that masked-token training chooses.", 0.15, most=1)
    mask_id: int | None = option("The mask token's id, where the tokenizer has none.", None)


@dataclass(frozen=True)
class Attention:
    causal: bool = option("A query sees no later key.", False)
    form: Literal["bool", "additive"] = option("True or 0 where a query may attend.", "bool")


@dataclass(frozen=True)
class Mfcc:
    backend: Literal["librosa", "torchaudio"] = option("The library whose frames are matched.", "librosa")
    n_mfcc: int = option("Coefficients in a frame, before deltas.", 13, least=1, most=1024)
    n_fft: int = option("Samples in a window.", 400, least=2, most=65536)
    hop_length: int = option("Samples between windows.", 160, least=1)
    n_mels: int = option("Mel filters.", 40, least=1, most=1024)
    fmin: float = option("The lower edge of the filters, in Hz.", 0.0)
    fmax: float | None = option("The upper edge of the filters, in Hz; half the rate by default.", None)
    deltas: int = option("Orders of differences appended to each frame.", 0, most=2)
    top_db: float | None = option("The floor, in dB under the clip's loudest value; null for none.", 80.0)
    normalize: bool = option("Zero mean and unit variance over the clip, for each coefficient.", False)


@dataclass(frozen=True)
class Ctc:
    input: str = option("The field of frames that the labels are aligned to.")
    subsampling: int = option("How many frames the model turns into one step.", 1, least=1)
    blank: int = option("The blank's id, which no label may have.", 0)


@dataclass(frozen=True)
class Field:
    """One field. Loading fills in `name`, `key`, `dtype` and `extras`, and a follower's `pad.side`."""

    kind: str = option("text, audio, image, array, sequence_label, label, meta, or a registered kind.")
    key: Key = option("Where the value is in the sample; the field's name by default.", "")
    dtype: Dtype | None = option("The output's dtype. A cast that changes a value is an error.", None)
    finite: bool = option("Make NaN and infinity an error.", False)
    optional: bool = option("An absent or None value is allowed, and FIELD_present says where.", False)
    shape: tuple[int, ...] | None = option("The sizes of one step, where no sample tells them.", None)
    axis: int = option("The varying axis of an array given.", 0, least=-8, most=8)
    out_axis: int = option("The varying axis's place in the output.", 1, least=-8, most=8)
    length: Length = option("Why lengths differ, and what happens to long and short samples.", Length())
    pad: Pad = option("How rows are brought to one width.", Pad())
    follows: str | None = option("The field whose kept steps, side and width this one takes.", None)
    outputs: Literal["huggingface"] | Mapping[Extra, str | Literal[False] | None] | None = option(
        "The key for each extra output, or huggingface for what transformers models take.", None
    )
    attention: Attention = option("The form of the attention output.", Attention())
    tokenizer: str | Tokenizer | None = option(
        "bytes, bytes_chat, an alphabet, a tiktoken encoding, a Hugging Face name or folder, or a tokenizer.json.", None
    )
    bos: bool | int | None = option("The first token: an id, true for the tokenizer's, or false.", None)
    eos: bool | int | Literal["if_complete"] | None = option(
        "The last token, as for bos; if_complete leaves it off a sample that was cut.", None
    )
    vocab_size: int | None = option("An id outside 0 to vocab_size - 1 is an error.", None, least=1)
    pair: tuple[Key, ...] | None = option("Two keys, joined by the tokenizer's pair template.", None)
    parts: tuple[Part, ...] | None = option("Texts that are tokenized one by one and joined.", None)
    chat: bool = option("The value is a list of messages for the tokenizer's chat template.", False)
    generate: bool = option("Give prompts for model.generate: no answer, EOS or targets.", False)
    targets: Targets | None = option("The targets to make from the tokens.", None)
    sample_rate: int = option("The rate to which clips are resampled.", 16000, least=1, most=10**7)
    input_rate: int | None = option("A bare waveform's rate; sample_rate by default.", None, least=1)
    mfcc: Mfcc | None = option("Turn clips into MFCC frames.", None)
    crop_or_pad: tuple[int, ...] | None = option("Height and width, around the centre.", None, least=1)
    ctc: Ctc | None = option("Reject samples whose labels CTC cannot align.", None)
    decoder_start: int | None = option("The id that opens decoder_inputs.", None)
    decoder_pad: int | None = option("The id that pads decoder_inputs; the tokenizer's, else 0.", None)
    classes: tuple[str, ...] | None = option("The names of the classes, in the order of their ids.", None)

    name: str = ""
    # Each output key beside the data, and the extra that it holds. Besides those of `Extra` there are
    # "present", and for transformers "int_mask", "use_cache" and "own_token_types" (if the tokenizer has them).
    extras: Mapping[str, str] = FrozenMap()


@dataclass(frozen=True)
class Recipe:
    """A validated recipe, as `load_recipe` gives it. Its attributes mirror the recipe's keys."""

    fields: Mapping[str, Field] = option("The fields of a batch, by name.")
    version: int = option("The version of the recipe format.", VERSION, least=1)
    seed: int = option("The seed of every draw: order, windows and token masking.", 0, most=2**64 - 1)
    on_error: Literal["raise", "reject"] = option("What a sample that cannot be read does.", "raise")
    on_empty: Literal["empty", "raise"] = option("What a batch with no sample left does.", "empty")
    warn_drop_rate: float | None = option(
        "Warn once when more than this share is rejected; null for never.", 0.05, most=1
    )
    batching: Batching = option("How build_loader and build_sampler form batches.", Batching())

    _written: str = dataclasses.field(default="{}", repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The recipe as it was written, with overrides applied and references resolved."""
        return json.loads(self._written)
