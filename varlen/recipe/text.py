"""The nested keys of token fields, which tokenizers and the derive stage read as well as the kinds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from varlen.recipe.options import option


@dataclass(frozen=True)
class TokenizerOptions:
    alphabet: str | None = option("One token for each of these characters, from id 1.", None)
    tiktoken: str | None = option("The name of a tiktoken encoding.", None)


@dataclass(frozen=True)
class Targets:
    objective: Literal["causal", "masked"] = option("Next-token or masked-token targets.", "causal")
    shift: bool = option("Give ids[:-1] as inputs and ids[1:] as targets.", False)
    if_none: Literal["reject", "keep", "raise"] = option("For a sample with nothing to learn.", "reject")
    rate: float = option("The share of tokens that masked-token training chooses.", 0.15, most=1)
    mask_id: int | None = option("The mask token's id, where the tokenizer has none.", None)
