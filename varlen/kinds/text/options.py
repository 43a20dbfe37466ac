"""The text kind's keys, and what they may say together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from varlen.features.chat.template import RESERVED_OPTIONS
from varlen.kinds.tokens import Tokens
from varlen.recipe.keys import Each, Key
from varlen.recipe.options import FrozenMap, derived, option
from varlen.recipe.parsing import refuse
from varlen.recipe.registry import POLICIES
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field
from varlen.recipe.text import Plain, Targets

TURNS = "turns"  # the value of `length.cut_first` that drops a chat's oldest exchanges


@dataclass(frozen=True)
class Part:
    key: Key | Each | None = option("Where the part's text or ids are in the sample; none for literal text.", None)
    template: str = option("Literal text around the value, which goes where {} stands.", "{}")
    learn: bool = option("Whether the part's tokens are targets.", True)
    optional: bool = option("Where the value is absent, None or empty, leave out the part and its template.", False)
    role: Literal["system", "user", "assistant"] | None = option("In a chat: whose message a plain text is.", None)

    def is_named(self, key: Key | None) -> bool:
        """Whether `key` is the part's key, or one of its alternatives."""
        own = self.key.each if isinstance(self.key, Each) else self.key
        return key is not None and key in (own if isinstance(own, tuple) else (own,))


@dataclass(frozen=True)
class ChatOptions:
    tools: Key | Literal[False] = option(
        "The sample's key of its tool schemas, if it has any; false for none.", "tools"
    )
    options: Mapping[str, Plain] = option(
        "Arguments for the template, such as enable_thinking.", FrozenMap(), least=-math.inf
    )
    learn: Literal["all", "last"] = option("Which of the assistant's turns are learned.", "all")
    images: Key = option("The sample's key of its pictures, if it has any, for the processor.", "images")


@dataclass(frozen=True, kw_only=True)
class TextOptions(Tokens.Options):
    pair: tuple[Key | Each, ...] | None = option("Two keys, joined by the tokenizer's pair template.", None)
    parts: tuple[Part, ...] | None = option("Texts that are tokenized one by one and joined.", None)
    chat: bool | ChatOptions = option("The value is a list of messages for the model's chat template.", False)
    generate: bool = option("Give prompts for model.generate: no answer, EOS or targets.", False)
    targets: Targets | None = option("The targets to make from the tokens.", None)
    spanned: bool = derived(False)  # a follower is given as spans of its characters

    @property
    def chat_options(self) -> ChatOptions:
        return self.chat if isinstance(self.chat, ChatOptions) else ChatOptions()


def settle(field: Field, rules: Rules) -> Field:
    """Check a text field's options. With `generate`, give the field as generation needs it."""
    options: TextOptions = field.options
    for form in ("parts", "chat") if options.pair is not None else ():
        rules.need(getattr(options, form) in (None, False), form, "it cannot go with pair. Remove one of them")
    rules.only_if(options.pair is None and options.parts is None, ["key"], "beside pair or parts, which name keys")
    if options.pair is not None:
        rules.need(len(options.pair) == 2, "pair", "expected two keys")
        keys = ["length.keep_first", "length.keep_last", "length.protect", "generate"]
        rules.only_if(False, keys, "in a pair, whose texts are cut one by one")
    rules.only_if(options.parts is not None or options.chat, ["length.cut_first"], "without parts or a chat")
    rules.only_if(not options.chat and options.parts is None, ["length.protect"], "with parts or a chat")
    if options.parts is not None:
        _check_parts(options.parts, field, rules)
    if field.alternatives and (options.pair or options.parts):
        message = "how much each alternative keeps would depend on the draw. With each, choose crop"
        rules.need(not POLICIES[field.length.chosen].random, "length.policy", message)
    if options.chat:
        _check_chat(options, field, rules)
    if options.targets:
        _check_targets(options.targets, field, rules)
    if options.generate:
        rules.need(not field.length.splits, "generate", "a prompt cannot be split. Choose a policy that cuts")
        return _for_generation(field, rules)
    return field


def _check_parts(parts: tuple[Part, ...], field: Field, rules: Rules) -> None:
    keys = [str(part.key) for part in parts if part.key is not None]
    rules.need(keys, "parts", "expected at least one part with a key")
    for at, part in enumerate(parts):
        rules.only_if(field.options.chat, [f"parts.{at}.role"], "without chat")
        if part.key is None:
            rules.need("{}" not in part.template, f"parts.{at}.key", "is missing; add it, or a template without {}")
            rules.only_if(False, [f"parts.{at}.optional"], "in literal text")
        else:
            rules.need(part.template.count("{}") == 1, f"parts.{at}.template", "expected {} once, for the value")
    cut_first, keys = field.length.cut_first, keys + [TURNS] * bool(field.options.chat)
    if cut_first is not None and cut_first not in keys and not any(part.is_named(cut_first) for part in parts):
        raise refuse(f"{rules.where}.length.cut_first", cut_first, keys)


def _check_chat(options: TextOptions, field: Field, rules: Rules) -> None:
    for at, part in enumerate(options.parts or ()):
        message = "the chat template writes the text around messages. Remove it, or give a part of plain text a role"
        rules.need(part.template == "{}" or part.role, f"parts.{at}.template", message)
    if options.parts is None and field.length.cut_first not in (None, TURNS):
        raise refuse(f"{rules.where}.length.cut_first", field.length.cut_first, [TURNS])
    for name in options.chat_options.options:
        message = "it is an argument of apply_chat_template, not of the template. Remove it"
        rules.need(name not in RESERVED_OPTIONS, f"chat.options.{name}", message)


def _check_targets(targets: Targets, field: Field, rules: Rules) -> None:
    options: TextOptions = field.options
    masked = targets.objective == "masked"
    rules.need(str(field.dtype).startswith(("int", "uint")), "dtype", "targets need an integer dtype")
    rules.only_if(masked, ["targets.rate", "targets.mask_id"], "with the causal objective")
    rules.need(not (masked and targets.shift), "targets.shift", "masked targets are never shifted")
    rules.need(targets.rate > 0, "targets.rate", "allowed: more than 0, up to 1")
    if targets.source is not None:
        _check_supervision(targets, options, rules)
    learns = [part.learn for part in options.parts or ()]
    rules.need(any(learns) or not learns, "parts", "no part is learned, so no sample would have a target")
    is_partly_learned = options.chat or not all(learns) or targets.source is not None
    if POLICIES[field.length.chosen].random and is_partly_learned and not options.generate:
        rules.need(
            targets.if_none == "keep",
            "targets.if_none",
            f"the policy {field.length.chosen} may draw unlearned tokens only, and no rejection may depend "
            "on a draw. Say if_none: keep, or crop",
        )


def _check_supervision(targets: Targets, options: TextOptions, rules: Rules) -> None:
    key = "targets.learn" if targets.given is None else "targets.given"
    rules.need(targets.learn is None or targets.given is None, key, "it cannot go with targets.learn. Remove one")
    joined = options.pair or options.parts or options.chat
    rules.need(not joined, key, "it is for one text or one list of ids; parts and chats say what is learned. Remove it")
    message = "masked targets are drawn anew. For ready ones, make labels a sequence_label that follows this field"
    rules.need(targets.given is None or targets.objective == "causal", key, message)
    message = f"the answer cannot be left out of ids that have {key}. Give the prompt alone, without targets"
    rules.need(not options.generate, "generate", message)


def _for_generation(field: Field, rules: Rules) -> Field:
    parts: tuple[Part, ...] | None = field.options.parts
    if parts:
        answers = (at for at, part in enumerate(parts) if part.learn and part.key is not None)
        parts = parts[: max(answers, default=len(parts))]
        message = "the last learned part is left out, and no part comes before it"
        rules.need(any(part.key is not None for part in parts), "generate", message)
    options = replace(field.options, parts=parts, eos=False, targets=None)
    return replace(field, options=options, pad=replace(field.pad, side="left"))
