"""The recipe's `batching` keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from varlen.recipe.options import option


@dataclass(frozen=True)
class Mix:
    """Loading fills in `unit`."""

    shares: Mapping[str, float] | Literal["equal"] = option("Each data set's, or each value's, share of an epoch.")
    unit: Literal["tokens", "samples"] | None = option(
        "What the shares count: by default tokens, or samples with by.", None
    )
    by: str | None = option("The label or meta field whose values are balanced, within one data set.", None)


@dataclass(frozen=True)
class Batching:
    """Loading turns `by` into a tuple of field names, empty where the recipe has no sequence field."""

    by: str | tuple[str, ...] = option("The field, or fields, whose lengths count.", ())
    batch_size: int | None = option("The most rows in a batch.", None, least=1)
    max_tokens: int | None = option("The most rows × width in a batch.", None, least=1, most=2**62)
    max_seconds: float | None = option("max_tokens for audio, as seconds with the padding.", None)
    max_padding: float = option("The share of an epoch's steps that may be padding.", 0.02, most=1)
    buckets: int | tuple[int, ...] | None = option(
        "A count of quantile buckets, or their inclusive upper boundaries.", None
    )
    bucket_shares: tuple[float, ...] | None = option(
        "For each bucket, the share of its samples drawn in an epoch.", None, most=1
    )
    pack: int | Literal["flat"] | None = option(
        "The width of rows filled with whole samples, or flat for one row without padding.", None, least=1
    )
    shuffle: bool = option("Draw a new order in each epoch.", True)
    drop_last: bool = option("Drop batches short of batch_size, and an incomplete round of ranks.", False)
    uneven: Literal["repeat", "drop", "raise"] = option(
        "For when splitting batches cannot give all ranks equally many.", "repeat"
    )
    evaluate: Literal["in_order", "by_length"] = option("The order of the samples with train=False.", "in_order")
    quadratic: int | None = option("A sequence of width w costs w + w²/quadratic against max_tokens.", None, least=1)
    mix: Mix | None = option("The shares of several data sets, or of a label's values, in an epoch.", None)
