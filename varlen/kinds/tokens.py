"""What `text` and `sequence_label` share: ids, strings and lists of words, between special tokens."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Literal, cast

import numpy as np

from varlen._util.arrays import as_array, cast_exactly
from varlen._util.memo import memoized
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.processors import load_processor
from varlen.features.tokenizers import Tokenizer, open_tokenizer
from varlen.features.tokenizers.base import Tokenized, encode_all
from varlen.features.tokenizers.huggingface import Ends, Transformers
from varlen.io.ragged import Ragged
from varlen.io.source import Source
from varlen.kinds.base import Kind, Setup
from varlen.kinds.special_tokens import INT64, SpecialTokens
from varlen.layout.columns import Column, Faults, plain_column, try_each
from varlen.layout.marks import TextMarks
from varlen.recipe.keys import Input, Key
from varlen.recipe.options import derived, option
from varlen.recipe.rules import Rules, fits
from varlen.recipe.schema import Field, KindOptions, Recipe
from varlen.recipe.text import FromSample, Targets, TokenizerOptions

MarkedIds = tuple[Any, TextMarks]  # one sample's ids, special tokens included, and what is known about them
_PER_SAMPLE = ("language", "task", "predict_timestamps", "src_lang", "tgt_lang")  # these change special tokens only
_TIME_STAMPS = 1501  # Whisper's, from 0 to 30 s. Their ids come right after that of <|notimestamps|>
_PASSAGE = re.compile(r"\S\s+\S|\w[。，！？]")  # more than one word


def column_of(read: Callable[[Any], MarkedIds], samples: Iterable[Any], faults: Faults) -> Column:
    results = try_each(read, samples, faults, ([], TextMarks()))
    return Column([ids for ids, _ in results], [len(ids) for ids, _ in results], [own for _, own in results], faults)


def is_words(value: object) -> bool:
    return isinstance(_first(value), str)


def _first(value: Any) -> object:
    """The first item of a list, a tuple or an array of one axis; None if it has none or is something else."""
    is_list = isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return value[0] if is_list and len(value) else None


@dataclass(frozen=True, kw_only=True)
class TokenOptions(KindOptions):
    tokenizer: str | TokenizerOptions | None = option(
        "bytes, bytes_chat, an alphabet, a tiktoken encoding, a Hugging Face name or folder, or a tokenizer.json.",
        None,
    )
    processor: str | None = option(
        "A Hugging Face processor's name or folder. It gives the tokenizer, and a chat's pictures.", None
    )
    bos: bool | int | None = option("The first token: an id, true for the tokenizer's, or false.", None)
    eos: bool | int | Literal["if_complete"] | None = option(
        "The last token, as for bos; if_complete leaves it off a sample that was cut.", None
    )
    vocab_size: int | None = option("An id outside 0 to vocab_size - 1 is an error.", None, least=1)
    counted: bool = derived(False)  # other values line up with its tokens or words

    def spanned_key(self, field: Field) -> Key | None:
        """The key of the text that a follower's spans may lie in; None where the field has no such text."""
        return None

    @property
    def sample_options(self) -> dict[str, FromSample]:
        """The tokenizer's options that come from each sample."""
        written = self.tokenizer.options if isinstance(self.tokenizer, TokenizerOptions) else {}
        return {name: each for name, each in written.items() if isinstance(each, FromSample)}

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        remedy = "give the tokenizer's option a default"
        options = (Input(each.key, each.default is not None, False, remedy) for each in self.sample_options.values())
        return (Input(field.sole_key), *options)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        self._refuse_in_follower(field, rules, ["bos", "eos"])
        if isinstance(tokenizer := self.tokenizer, TokenizerOptions):
            alphabet, tiktoken = tokenizer.alphabet, tokenizer.tiktoken
            named = sum(map(bool, (alphabet, tiktoken, tokenizer.huggingface)))
            is_one = named == 1 or (named == 0 and self.sample_options)
            rules.need(is_one, "tokenizer", "expected one of alphabet, tiktoken and huggingface")
            rules.only_if(not (alphabet or tiktoken), ["tokenizer.options"], "without tokenizer.huggingface")
            for name in self.sample_options:
                message = f"only these can come from each sample: {', '.join(_PER_SAMPLE)}. Give it a value"
                rules.need(name in _PER_SAMPLE, f"tokenizer.options.{name}", message)
                self._refuse_in_follower(field, rules, [f"tokenizer.options.{name}"])
            repeated = alphabet and len(set(alphabet)) < len(alphabet)
            rules.need(not repeated, "tokenizer.alphabet", "expected each character once")
        return field

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        is_followed = any(other.follows == field.name for other in recipe.fields.values())
        counted = bool(self.counted or is_followed or field.length.protect is not None)
        return replace(field, options=replace(self, counted=counted))

    def huggingface_outputs(self, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
        rules.need(field.out_axis in (1, -1), "out_axis", "transformers models take [batch, time]")
        return {}

    @staticmethod
    def _refuse_in_follower(field: Field, rules: Rules, keys: Iterable[str]) -> None:
        rules.only_if(field.follows is None, keys, f"in a follower, which takes its steps from {field.follows}")


class Tokens(Kind):
    """The base of the kinds whose steps are ids."""

    Options: ClassVar[type] = TokenOptions
    options: TokenOptions
    target_options: Targets | None = None
    tracks_offsets = False  # marks say where in its text each token came from
    dtype = "int64"
    ranks = (1,)
    tokenized = True
    samples_per_read = 512
    stream_buffer = 8192

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.where = f"fields.{field.name}"
        self.tail_if_complete = self.options.eos == "if_complete"
        self.processor = setup.processor
        if self.processor is None and self.options.processor:
            self.processor = load_processor(self.options.processor, f"{self.where}.processor")
        self.tokenizer = self._open_tokenizer(setup.tokenizer)
        head, tail = self._added_by(self.tokenizer) if self.tokenizer and not field.follows else ((), ())
        # A string gets the special tokens that its tokenizer would add, and ready ids only those that the recipe names.
        self.around_text, self.around_ids = self._around(head, tail), self._around((), ())
        self.special_tokens = self.around_text.marks
        self._defaults = {name: self._default(name) for name in self.options.sample_options}
        self._takes_as_given = setup.transform is None and not (self.around_ids.head or self.around_ids.tail)

    def _open_tokenizer(self, given: object) -> Tokenizer | None:
        """The tokenizer that was `given` beside the recipe, or else the recipe's, or else the processor's."""
        if given is None:
            given = self.options.tokenizer
        if given is None and (self.options.processor or self.field.follows is None):
            given = getattr(self.processor, "tokenizer", None)
        return None if given is None else open_tokenizer(given, f"{self.where}.tokenizer")

    def _added_by(self, tokenizer: Tokenizer) -> Ends:
        return tokenizer.head, tokenizer.tail

    def _default(self, name: str) -> object:
        """The default of an option that samples set. The tokenizer's own value replaces the recipe's."""
        if not (isinstance(self.tokenizer, Transformers) and hasattr(self.tokenizer.original, name)):
            raise RecipeError(f"{self.where}.tokenizer.options.{name}: the tokenizer has no such option. Remove it")
        default = cast(TokenizerOptions, self.options.tokenizer).values.get(name)
        return default and (getattr(self.tokenizer.original, name) or default)

    @memoized
    def _around_with(self, *values: object) -> SpecialTokens:
        """The special tokens under a sample's values for its options, where None or "" stands for the default."""
        options = {
            name: default if own in (None, "") else own for (name, default), own in zip(self._defaults.items(), values)
        }
        return self._around(*cast(Transformers, self.tokenizer).ends_with(options))

    @memoized
    def _around(self, head: tuple[int, ...], tail: tuple[int, ...]) -> SpecialTokens:
        """A tokenizer's `head` and `tail`, or in their place what the recipe asks for."""
        asked = [next(iter(self._special(role, ())), None) for role in ("bos", "eos")]
        # An ordinary token that serves as EOS, such as a line break, may also be part of the text.
        bos, eos = (each if not self.tokenizer or each in self.tokenizer.special else None for each in asked)
        return SpecialTokens(self._special("bos", head), self._special("eos", tail), bos, eos)

    def _special(self, role: str, default: tuple[int, ...]) -> tuple[int, ...]:
        wanted = getattr(self.options, role)
        if wanted is None or wanted is False:
            return default if wanted is None else ()
        token = wanted if type(wanted) is int else getattr(self.tokenizer, role, None)
        if token is None:
            lack = f"the tokenizer has no {role.upper()} token" if self.tokenizer else "there is no tokenizer"
            raise RecipeError(f"{self.where}.{role}: found {wanted!r}, but {lack}. Give the token's id instead")
        size = self.options.vocab_size
        if not fits(token, str(self.field.dtype)) or (size and token >= size):
            bounds = f"the dtype {self.field.dtype}" + (f" and vocab_size {size}" if size else "")
            raise RecipeError(f"{self.where}.{role}: the id {token} does not fit {bounds}. Raise that limit")
        return (token,)

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        if type(values) is Ragged and not (self._transform or self.tracks_offsets):
            column = self.around_ids.around_all(values, self.field.length.max)
        else:
            column = plain_column(values, types) if self._takes_as_given else None
        may_hold_text = column and self.tokenizer and column.form in (list, np.ndarray)
        if column and not (may_hold_text and any(isinstance(_first(each), (str, dict)) for each in values)):
            return column
        if self.tokenizer is None:
            return column_of(lambda value: self.enclosed(self.as_ids(value), self.around_ids), values, {})
        needs_marks = self.options.counted or self.tracks_offsets or self.tokenizer.no_timestamps
        if types == {str} and not (needs_marks or self._transform):
            with contextlib.suppress(SampleError):  # all strings are marked alike, unless one is at fault
                rows = list(map(self.around_text.around_once, encode_all(self.tokenizer.encode, values)))
                return Column(rows, list(map(len, rows)), [self.around_text.marks] * len(rows), form=list)
        return self._read_texts(self.tokenizer, values if self._defaults else list(zip(values)))

    def _read_texts(self, tokenizer: Tokenizer, samples: Sequence[Sequence[Any]]) -> Column:
        """Each sample is a string, words or ids, and then its value for each of the tokenizer's options."""
        faults: Faults = {}
        texts = try_each(lambda sample: self._texts_of(sample[0], tokenizer.word_prefix), samples, faults, [])
        encoded = Tokenized(tokenizer, list(chain.from_iterable(texts)), spans=self.tracks_offsets)

        def read(at: int) -> MarkedIds:
            value, *options = samples[at]
            if not texts[at]:
                return self.enclosed(self.as_ids(value), self.around_ids)
            if not all(isinstance(each, str | bool | None) for each in options):
                cause = f"found {brief(options)} as its {', '.join(self._defaults)}; expected a text"
                raise SampleError(cause, "wrong_type")
            special = self._around_with(*options) if options else self.around_text
            if not isinstance(value, str):
                words = [encoded[word][0] for word in texts[at]]
                sizes = [len(special.head), *map(len, words), len(special.tail)]
                marks = TextMarks(word=np.array([-1, *range(len(words)), -1]).repeat(sizes), words=len(words))
                return self.enclosed(list(chain.from_iterable(words)), special, marks)
            (ids, spans), last = encoded[value], tokenizer.no_timestamps
            if last and special.head[-1:] == (last,) and any(last < each <= last + _TIME_STAMPS for each in ids):
                special = self._around(special.head[:-1], special.tail)
            return self.enclosed(
                ids, special, TextMarks(offsets=special.offsets(spans)) if self.tracks_offsets else None
            )

        return column_of(read, range(len(samples)), faults)

    def _texts_of(self, value: Any, word_prefix: str) -> list[str]:
        """What is tokenized of a value: a string, each of its words, or nothing if it is ids."""
        if isinstance(value, str):
            return [value]
        if self.tracks_offsets or not is_words(value):
            return []
        if not all(issubclass(each, str) for each in set(map(type, value))):
            raise SampleError(f"found {brief(value)}; expected words, which are all strings", "wrong_type")
        if not (self.options.counted or self.field.follows) and any(map(_PASSAGE.search, value)):
            key = self.field.input_keys[0]
            raise SampleError(
                f"found {brief(value)}, which is a list of texts and not of words. For a row for each, set key: "
                f"{{each: {key}}}; for the first alone, set key: {key}.0; or join them into one string",
                "wrong_type",
            )
        return [word_prefix + word for word in value]

    def enclosed(
        self, ids: Any, special: SpecialTokens, marks: TextMarks | None = None, content: slice | None = None
    ) -> MarkedIds:
        """A sample's own ids, transformed and between their special tokens. Every form of value ends here.

        `marks` count the steps of the result. Ids outside `content` are the sample's own BOS and EOS, which come once.
        """
        if marks:
            marks.head, marks.tail = special.marks.head, special.marks.tail
        else:
            content = special.content(ids)
        if content and content.stop - content.start < (given := len(ids)):
            ids = ids[content]
            if marks:
                _keep_within(marks, range(marks.head, marks.head + len(ids)))
            if self.options.counted:  # a follower has a value for each given id, also for those
                word = np.arange(content.start - len(special.head), content.stop + len(special.tail))
                word[(word < 0) | (word >= given)] = -1
                marks = replace(marks or special.marks, word=word, words=given)
        if self._transform:
            ids = self._transform_ids(ids, marks)
        return special.around(ids, self.field.length.max), marks or special.marks

    def _transform_ids(self, ids: list[int] | np.ndarray, marks: TextMarks | None) -> list[int] | np.ndarray:
        """The transform sees no special token. Ids that have `marks` must each stay where they are."""
        if marks is None:
            return _one_axis(self._transformed(self.exact_ids(ids)))
        separator = [step - marks.head for step in marks.separator or ()]
        result, own = self.exact_ids(ids).copy(), np.delete(np.arange(len(ids)), separator)
        changed = self.exact_ids(self._transformed(result[own]))
        if len(changed) != len(own):
            raise SampleError(
                f"the transform turned {len(own)} ids into {len(changed)}, and words, parts and turns would "
                "no longer line up with them. Keep their number",
                "wrong_shape",
            )
        result[own] = changed
        return result.tolist()

    def as_ids(self, value: object) -> list[int] | np.ndarray:
        """A value that is ids already, as a list or a one-dimensional array."""
        if self.tracks_offsets:
            cause = "it is ids or words, and offsets and spans count the characters of a string. Give one"
            raise SampleError(cause, "wrong_type")
        first = value if isinstance(value, (str, dict)) else _first(value)
        if isinstance(first, str):
            cause = "the field has no tokenizer. Name one in the recipe, as in tokenizer: bytes, or pass tokenizer="
            if self.tokenizer:
                cause = "a part, a pair or an answer takes a string or ids. Join the list into one string"
            raise SampleError(f"found the text {brief(value)}, and {cause}", "wrong_type")
        if isinstance(first, dict):
            remedy = "If these are messages, set chat: true, or use a chat recipe such as chat or chat_completion"
            raise SampleError(f"found {brief(value)}; expected a text or token ids. {remedy}", "wrong_type")
        return value if isinstance(value, list) else _one_axis(value)

    def exact_ids(self, ids: object) -> np.ndarray:
        """Ids of any container as an int64 array."""
        return cast_exactly(_one_axis(ids.read() if isinstance(ids, Source) else ids), INT64)


def _keep_within(marks: TextMarks, content: range) -> None:
    """Take a sample's own BOS and EOS out of what `marks` say about its `content`."""
    if marks.answer and marks.answer.start >= content.stop:  # an answer that is only EOS cannot be cut away
        marks.answer = None
    for name in ("answer", "cut_first", "alternative"):
        if (steps := getattr(marks, name)) is not None:
            setattr(marks, name, content[max(steps.start - content.start, 0) : max(steps.stop - content.start, 0)])
    if marks.learned is not None:
        marks.learned[: content.start] = False


def _one_axis(ids: object) -> np.ndarray:
    array = as_array(ids)
    if array.ndim != 1:
        found = f"the shape {array.shape}" if array.ndim else f"the single value {brief(ids)}"
        raise SampleError(f"found {found}; expected one axis of ids, or a text as a string", "wrong_shape")
    return array


def tokenizer_of(kind: Kind) -> Tokenizer | None:
    return kind.tokenizer if isinstance(kind, Tokens) else None


def targets_of(kind: Kind) -> Targets | None:
    return kind.target_options if isinstance(kind, Tokens) else None
