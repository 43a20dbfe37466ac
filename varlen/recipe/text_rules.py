"""What the options of token fields may say together."""

from __future__ import annotations

from dataclasses import replace

from varlen.recipe.parsing import refuse
from varlen.recipe.registry import POLICIES
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Tokenizer


def settle(field: Field, rules: Rules) -> Field:
    """Check a field's token options. With `generate`, give the field as generation needs it."""
    if isinstance(field.tokenizer, Tokenizer):
        alphabet, tiktoken = field.tokenizer.alphabet, field.tokenizer.tiktoken
        rules.need(bool(alphabet) != bool(tiktoken), "tokenizer", "expected one of alphabet and tiktoken")
        repeated = alphabet and len(set(alphabet)) < len(alphabet)
        rules.need(not repeated, "tokenizer.alphabet", "expected each character once")
    forms = [key for key in ("pair", "parts", "chat") if getattr(field, key) not in (None, False)]
    for form in forms[1:]:
        rules.need(False, form, f"a field takes one of pair, parts and chat, and this has {forms[0]}")
    rules.only_if(field.pair is None and field.parts is None, ["key"], "beside pair or parts, which name keys")
    if field.pair is not None:
        rules.need(len(field.pair) == 2, "pair", "expected two keys")
        keys = ["length.keep_first", "length.keep_last", "length.protect", "generate"]
        rules.only_if(False, keys, "in a pair, whose texts are cut one by one")
    rules.only_if(field.parts is not None, ["length.cut_first"], "without parts")
    rules.only_if(not field.chat and field.parts is None, ["length.protect"], "with parts or a chat")
    if field.parts is not None:
        _check_parts(field, rules)
    if field.targets:
        _check_targets(field, rules)
    return _for_generation(field, rules) if field.generate else field


def _check_parts(field: Field, rules: Rules) -> None:
    parts = field.parts or ()
    rules.need(parts, "parts", "expected at least one part")
    for at, part in enumerate(parts):
        rules.need(part.template.count("{}") == 1, f"parts.{at}.template", "expected {} once, for the value")
    keys = [part.key for part in parts]
    if field.length.cut_first is not None and field.length.cut_first not in keys:
        raise refuse(f"{rules.where}.length.cut_first", field.length.cut_first, list(map(str, keys)))


def _check_targets(field: Field, rules: Rules) -> None:
    if (targets := field.targets) is None:
        return
    masked = targets.objective == "masked"
    rules.need(str(field.dtype).startswith(("int", "uint")), "dtype", "targets need an integer dtype")
    rules.only_if(masked, ["targets.rate", "targets.mask_id"], "with the causal objective")
    rules.need(not (masked and targets.shift), "targets.shift", "masked targets are never shifted")
    rules.need(targets.rate > 0, "targets.rate", "allowed: more than 0, up to 1")
    learns = [part.learn for part in field.parts or ()]
    rules.need(any(learns) or not learns, "parts", "no part is learned, so no sample would have a target")
    if POLICIES[field.length.chosen].random and (field.chat or not all(learns)) and not field.generate:
        rules.need(
            targets.if_none == "keep",
            "targets.if_none",
            f"the policy {field.length.chosen} may draw unlearned tokens only, and no rejection may depend "
            "on a draw. Say if_none: keep, or crop",
        )


def _for_generation(field: Field, rules: Rules) -> Field:
    parts = field.parts
    if parts:
        answer = max((at for at, part in enumerate(parts) if part.learn), default=len(parts))
        rules.need(answer, "generate", "the last learned part is left out, and no part comes before it")
        parts = parts[:answer]
    return replace(field, parts=parts, eos=False, targets=None, pad=replace(field.pad, side="left"))
