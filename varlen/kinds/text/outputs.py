"""The keys that transformers models take beside a text's ids."""

from __future__ import annotations

from varlen.kinds.text.options import TextOptions
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field


def huggingface_outputs(field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
    """The extra under each key, for a leading text field."""
    options: TextOptions = field.options
    labels = {"labels": "targets"} if options.targets else {}
    message = "transformers models shift the labels themselves, and would learn two steps ahead. Remove it"
    rules.need(not (options.targets and options.targets.shift), "targets.shift", message)
    if pack is None:
        outputs = {"attention_mask": "int_mask", **labels}
        if options.pair:
            outputs["token_type_ids"] = "own_token_types"  # only where the tokenizer has them
        if field.pad.side == "left" and not options.generate:
            outputs["position_ids"] = "positions"
        return outputs
    causal = not options.pair and not (options.targets and options.targets.objective == "masked")
    rules.need(causal, "outputs", "it keeps packed samples apart in causal models only. Name the attention output")
    # Eager, SDPA and flex attention find the samples by their positions, and flash attention by the offsets.
    return {
        **labels,
        "position_ids": "positions",
        "use_cache": "use_cache",
        "cu_seq_lens_q": "cu_seqlens",
        "cu_seq_lens_k": "cu_seqlens",
        "max_length_q": "max_seqlen",
        "max_length_k": "max_seqlen",
    }
