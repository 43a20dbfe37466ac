"""What `text` and `sequence_label` share: ids, strings and lists of words, between special tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array, cast_exactly
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.tokenizers import Tokenizer, open_tokenizer
from varlen.io.source import Source, Steps
from varlen.kinds.base import Kind, Setup, plain_column
from varlen.layout.columns import UNMARKED, Column, Faults, Marks, each
from varlen.recipe.rules import fits
from varlen.recipe.schema import Field

Ids = tuple[int, ...]
_T = TypeVar("_T")
_INT64 = np.dtype(np.int64)


class Frame:
    """The special tokens before and behind a sample."""

    def __init__(self, head: Ids, tail: Ids) -> None:
        self.head, self.tail = head, tail
        self.marks = Marks(len(head), len(tail))
        self._arrays = np.array(head, dtype=np.int64), np.array(tail, dtype=np.int64)

    def around(self, ids: Any, lazily_over: int | None = None) -> Any:
        """The framed ids. An array longer than `lazily_over`, which will be cut, is not copied first."""
        if not self.head and not self.tail:
            return ids
        if isinstance(ids, list):
            return [*self.head, *ids, *self.tail]
        if lazily_over and len(ids) > lazily_over:
            return _Framed(self._arrays[0], ids, self._arrays[1])
        return np.concatenate((self._arrays[0], cast_exactly(ids, _INT64), self._arrays[1]))


class _Framed(Source):
    def __init__(self, *pieces: np.ndarray) -> None:
        self._pieces = pieces
        self.shape = (sum(map(len, pieces)),)

    def take(self, steps: Steps) -> np.ndarray:
        at = np.arange(steps.start, steps.stop) if isinstance(steps, slice) else steps
        taken = []
        for piece in self._pieces:
            taken.append(cast_exactly(piece[at[(at >= 0) & (at < len(piece))]], _INT64))
            at = at - len(piece)
        return np.concatenate(taken)


def in_one_call(encode: Callable[[list[Any]], list[_T]], items: dict[int, Any], faults: Faults) -> dict[int, _T]:
    """Encode `items`, which are by place, all at once; singly only to find those that cannot be."""
    try:
        return dict(zip(items, encode(list(items.values())))) if items else {}
    except Exception as error:  # `tokenizers` raises TypeError for a lone surrogate, and a bare Exception
        if len(items) == 1:
            [(at, item)] = items.items()
            cause = f"the tokenizer cannot encode {brief(item)} ({error}); clean the text"
            faults[at] = error if isinstance(error, SampleError) else SampleError(cause, "wrong_type")
            return {}
    return {at: ids for place, item in items.items() for at, ids in in_one_call(encode, {place: item}, faults).items()}


def is_words(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UOT" and value.ndim == 1 and value.size > 0 and isinstance(value[0], str)
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], str)


class Tokens(Kind):
    dtype = "int64"
    accepts = Kind.accepts | {"tokenizer", "bos", "eos", "vocab_size"}
    ranks = (1,)

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._where = f"fields.{field.name}"
        given = field.tokenizer if setup.tokenizer is None else setup.tokenizer
        if given is not None:
            self.tokenizer = open_tokenizer(given, f"{self._where}.tokenizer")
        head, tail = self._added_by(self.tokenizer) if self.tokenizer and not field.follows else ((), ())
        self._for_text = Frame(self._special("bos", head), self._special("eos", tail))
        self._for_ids = Frame(self._special("bos", ()), self._special("eos", ()))
        self.frame = self._for_text.marks
        self._untouched = setup.transform is None and self._for_ids.marks == UNMARKED

    def _added_by(self, tokenizer: Tokenizer) -> tuple[Ids, Ids]:
        return tokenizer.head, tokenizer.tail

    def _special(self, role: str, default: Ids) -> Ids:
        wanted = getattr(self.field, role)
        if wanted is None or wanted is False:
            return default if wanted is None else ()
        token = wanted if type(wanted) is int else getattr(self.tokenizer, role, None)
        if token is None:
            lack = f"the tokenizer has no {role.upper()} token" if self.tokenizer else "there is no tokenizer"
            raise RecipeError(f"{self._where}.{role}: found {wanted!r}, but {lack}. Give the token's id instead")
        self._check_id(role, token)
        return (token,)

    def _check_id(self, key: str, token: int) -> None:
        size = self.field.vocab_size
        if not fits(token, str(self.field.dtype)) or (size and token >= size):
            bounds = f"the dtype {self.field.dtype}" + (f" and vocab_size {size}" if size else "")
            raise RecipeError(f"{self._where}.{key}: the id {token} does not fit {bounds}. Widen them")

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        column = plain_column(values, types) if self._untouched else None
        if column and not (self.tokenizer and Tensor not in types and any(map(is_words, values))):
            return column
        faults: Faults = {}
        texts = {at: value for at, value in enumerate(values) if isinstance(value, str)}
        words = {at: list(value) for at, value in enumerate(values) if is_words(value)} if types != {str} else {}
        encoded: dict[int, Any] = {}
        if self.tokenizer:
            encoded = in_one_call(self.tokenizer.encode, texts, faults)
            encoded.update(in_one_call(self.tokenizer.encode_words, words, faults))

        def read(at: int) -> tuple[Any, Marks]:
            if at not in encoded:
                return self._framed(self._ids(values[at]), self._for_ids)
            if at in texts:
                return self._framed(encoded[at], self._for_text)
            return self._words(encoded[at], len(words[at]))

        return self._column(read, range(len(values)), faults)

    def _column(self, read: Callable[[Any], tuple[Any, Marks]], items: Sequence[Any], faults: Faults) -> Column:
        results = each(read, items, faults, ([], UNMARKED))
        ids = [result[0] for result in results]
        return Column(ids, list(map(len, ids)), [result[1] for result in results], faults)

    def _ids(self, value: Any) -> Any:
        """A value that is ids already, as a list or a one-dimensional array."""
        if isinstance(value, str) or is_words(value):
            raise SampleError(
                f"found the text {brief(value)}, and the field has no tokenizer. Name one in the recipe, "
                "as in tokenizer: bytes, or pass tokenizer=",
                "wrong_type",
            )
        if isinstance(value, list):
            return value
        array = as_array(value)
        if array.ndim != 1:
            raise SampleError(f"found the shape {array.shape}; expected one axis of ids", "wrong_shape")
        return array

    def _framed(self, ids: Any, frame: Frame) -> tuple[Any, Marks]:
        if self._transform:
            ids = self._ids(self._transformed(self._exact(ids)))
        return frame.around(ids, self.field.length.max), frame.marks

    def _exact(self, ids: Any) -> np.ndarray:
        """Ids of any container as an int64 array."""
        return cast_exactly(self._ids(ids.read() if isinstance(ids, Source) else as_array(ids)), _INT64)

    def _in_place(self, ids: list[int]) -> list[int]:
        """Ids that carry marks, transformed: each must stay where it is."""
        if not self._transform:
            return ids
        result = self._exact(self._transformed(self._exact(ids)))
        if len(result) != len(ids):
            raise SampleError(
                f"the transform turned {len(ids)} ids into {len(result)}, and words, parts and turns would "
                "no longer line up with them. Keep their number",
                "wrong_shape",
            )
        return result.tolist()

    def _words(self, encoded: tuple[list[int], list[int]], words: int) -> tuple[Any, Marks]:
        (ids, word), frame = encoded, self._for_text
        head, tail = len(frame.head), len(frame.tail)
        marks = Marks(head, tail, word=np.array([-1] * head + word + [-1] * tail, dtype=np.int64), words=words)
        return frame.around(self._in_place(ids)), marks
