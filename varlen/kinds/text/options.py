"""The text kind's keys, and what they may say together."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Literal

from varlen.errors import SampleError
from varlen.kinds.tokens import TokenOptions
from varlen.recipe.keys import Each, Input, Key
from varlen.recipe.options import FrozenMap, derived, option
from varlen.recipe.parsing import refuse
from varlen.recipe.registry import POLICIES
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Recipe
from varlen.recipe.text import Plain, Targets

TURNS = "turns"  # the value of `length.cut_first` that drops a chat's oldest exchanges


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == 0)


@dataclass(frozen=True)
class Part:
    key: Key | Each | None = option("Where the part's text or ids are in the sample; none for literal text.", None)
    template: str = option("Literal text around the value, which goes where {} stands.", "{}")
    learn: bool = option("Whether the part's tokens are targets.", True)
    optional: bool = option("Where the value is absent, None or empty, leave out the part and its template.", False)
    role: Literal["system", "user", "assistant"] | None = option("In a chat: whose message a plain text is.", None)

    @functools.cached_property
    def is_each(self) -> bool:
        return isinstance(self.key, Each)

    @functools.cached_property
    def around(self) -> tuple[str, str]:
        """The literal text before the value and behind it."""
        return self.template.partition("{}")[::2]

    def fill(self, text: str) -> str:
        return text.join(self.around)

    def is_named(self, key: Key | None) -> bool:
        """Whether `key` is the part's key, or one of its alternatives."""
        own = self.key.each if isinstance(self.key, Each) else self.key
        return key is not None and key in (own if isinstance(own, tuple) else (own,))


def lacks_prompt(first: Part) -> SampleError:
    cause = f"it has no {first.key!r}, and its answers do not begin with a shared prompt either"
    return SampleError(f"{cause}. Set parts.0.key to the prompt's key", "missing_key")


@dataclass(frozen=True)
class ChatOptions:
    system: Key | Literal[False] = option("The sample's key of its system prompt, if any; false for none.", "system")
    tools: Key | Literal[False] = option("The sample's key of its tool schemas, if any; false for none.", "tools")
    images: Key | Literal[False] = option("The sample's key of its pictures, if any; false for none.", "images")
    options: Mapping[str, Plain] = option(
        "Arguments for the template, such as enable_thinking.", FrozenMap(), least=-math.inf
    )
    learn: Literal["all", "last"] = option("Which of the assistant's turns are learned.", "all")
    reasoning: Literal["required", "optional"] = option(
        "Whether it is an error if the template drops the reasoning of the last answer.", "required"
    )

    @property
    def inputs(self) -> dict[str, Input]:
        """What a chat reads from a sample after its messages. A sample may lack any of them."""
        keys = {"options": "chat_template_kwargs", "system": self.system, "tools": self.tools, "images": self.images}
        if self.images == ChatOptions.images:
            keys["image"] = "image"
        return {
            name: Input(key, optional=True, positional=False, paths=name.startswith("image"))
            for name, key in keys.items()
            if key is not False
        }


@dataclass(frozen=True, kw_only=True)
class TextOptions(TokenOptions):
    pair: tuple[Key | Each, ...] | None = option("Two keys, joined by the tokenizer's pair template.", None)
    parts: tuple[Part, ...] | None = option("Texts that are tokenized one by one and joined.", None)
    chat: bool | ChatOptions = option("The value is a list of messages for the model's chat template.", False)
    generate: bool = option("Give prompts for model.generate: no answer, EOS or targets.", False)
    targets: Targets | None = option("The targets to make from the tokens.", None)
    spanned: bool = derived(False)  # a follower is given as spans of its characters
    shares_pictures: bool = derived(False)  # another field reads the chat's pictures

    @property
    def chat_options(self) -> ChatOptions:
        return self.chat if isinstance(self.chat, ChatOptions) else ChatOptions()

    @property
    def is_supervised(self) -> bool:
        return self.targets is not None and self.targets.source is not None

    def spanned_key(self, field: Field) -> Key | None:
        key = self.pair[1] if self.pair else field.sole_key
        return None if self.parts or self.chat or field.alternatives or isinstance(key, Each) else key

    def answer_keys(self, field: Field) -> tuple[Key, ...]:
        """The keys of alternatives that answer one prompt. Each is read beside the others, to find that prompt."""
        is_causal = self.targets and self.targets.objective == "causal" and not self.is_supervised
        are_answers = self.parts or self.chat or is_causal or field.named_outputs.get("learned")
        keys = [part.key for part in self.parts] if self.parts else [field.key]
        lists = [key.each for key in keys if isinstance(key, Each)]
        is_one_list = len(lists) == 1 and not self.is_supervised
        return lists[0] if are_answers and is_one_list and isinstance(lists[0], tuple) else ()

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        if self.parts:
            remedy = "set optional: true in its part"
            own = tuple(Input(part.key, part.optional, remedy=remedy) for part in self.parts if part.key is not None)
        elif self.pair:
            own = tuple(Input(key, remedy="set on_error: reject") for key in self.pair)
        else:
            own = super().sample_inputs(field)
        if self.targets and self.targets.source is not None:
            return (*own, Input(self.targets.source, remedy="set on_error: reject"))
        answers = (Input(key, optional=True, positional=False) for key in self.answer_keys(field))
        return (*own, *(self.chat_options.inputs.values() if self.chat else ()), *answers)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        """With `generate`, this gives the field as generation needs it."""
        self._refuse_in_follower(field, rules, ["pair", "parts", "chat", "generate", "targets"])
        field = super().resolve_field(field, rules)
        for form in ("parts", "chat") if self.pair is not None else ():
            rules.need(getattr(self, form) in (None, False), form, "it cannot go with pair. Remove one of them")
        rules.only_if(self.pair is None and self.parts is None, ["key"], "beside pair or parts, which name keys")
        for name in self.sample_options:
            is_plain = not (self.pair or self.parts or self.chat or self.is_supervised or self.answer_keys(field))
            message = "an option from each sample is for one text, without pair, parts, chat or a loss mask"
            rules.need(is_plain, f"tokenizer.options.{name}", f"{message}. Give it a fixed value")
        if self.pair is not None:
            rules.need(len(self.pair) == 2, "pair", "expected two keys")
            keys = ["length.keep_first", "length.keep_last", "length.protect", "generate"]
            rules.only_if(False, keys, "in a pair, whose texts are cut one by one")
        rules.only_if(self.parts is not None or self.chat, ["length.cut_first"], "without parts or a chat")
        rules.only_if(not self.chat and self.parts is None, ["length.protect"], "with parts or a chat")
        _check_parts(self, field, rules)
        if field.alternatives and (self.pair or self.parts):
            message = "how much each alternative keeps would depend on the draw. With each, choose crop"
            rules.need(not POLICIES[field.length.chosen].random, "length.policy", message)
        if self.targets:
            _check_targets(self.targets, self, field, rules)
        if self.generate:
            rules.need(not field.length.splits, "generate", "a prompt cannot be split. Choose a policy that cuts")
            return _for_generation(self, field, rules)
        return field

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        packed = self.generate and recipe.batching.pack is not None
        rules.need(not packed, "generate", "it cannot go with batching.pack. Remove one of the two")
        others = [other for other in recipe.fields.values() if other.name != field.name]
        options = replace(
            self,
            counted=self.is_supervised or bool(field.named_outputs.get("word_ids")),
            spanned=any(other.follows == field.name and other.option("has_spans") for other in others),
            shares_pictures=bool(self.chat) and any({"images", "image"} & {*other.input_keys} for other in others),
        )
        return TokenOptions.resolve_in_recipe(options, field, recipe, rules)

    def own_outputs(self, field: Field, pack: int | str | None) -> dict[str, str | None]:
        possible = {"token_types": bool(self.pair)}
        if field.follows is None:
            single = not (self.pair or self.parts or self.chat)
            possible |= {"learned": True, "offsets": not self.chat, "word_ids": single}
        possible["shift_labels"] = bool(self.targets and self.targets.objective == "causal")
        outputs: dict[str, str | None] = {extra: None for extra, can in possible.items() if can}
        return outputs | {"targets": "labels"} if self.targets else outputs

    def huggingface_outputs(self, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
        outputs = super().huggingface_outputs(field, pack, rules)
        if field.follows:
            return outputs
        labels = {"labels": "targets"} if self.targets else {}
        message = "transformers models shift the labels themselves, and would learn two steps ahead. Remove it"
        rules.need(not (self.targets and self.targets.shift), "targets.shift", message)
        if pack is None:
            outputs = {"attention_mask": "int_mask", **labels}
            if self.pair:
                outputs["token_type_ids"] = "own_token_types"  # only where the tokenizer has them
            if field.pad.side == "left" and not self.generate:
                outputs["position_ids"] = "positions"
            return outputs
        causal = not self.pair and not (self.targets and self.targets.objective == "masked")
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


def _check_parts(options: TextOptions, field: Field, rules: Rules) -> None:
    parts = options.parts or ()
    keys = [str(part.key) for part in parts if part.key is not None]
    rules.need(keys or options.parts is None, "parts", "expected at least one part with a key")
    for at, part in enumerate(parts):
        rules.only_if(options.chat, [f"parts.{at}.role"], "without chat")
        message = "the chat template writes the text around messages. Remove it, or give a part of plain text a role"
        rules.need(part.template == "{}" or part.role or not options.chat, f"parts.{at}.template", message)
        if part.key is None:
            rules.need("{}" not in part.template, f"parts.{at}.key", "is missing; add it, or a template without {}")
            rules.only_if(False, [f"parts.{at}.optional"], "in literal text")
        else:
            most = 1 if options.chat or part.is_each else 2
            message = "expected {} once, for the value; without chat or each, twice for a list of [prompt, answer]"
            rules.need(1 <= part.template.count("{}") <= most, f"parts.{at}.template", message)
    cut_first, keys = field.length.cut_first, [*keys, TURNS] if options.chat else keys
    if cut_first is not None and cut_first not in keys and not any(part.is_named(cut_first) for part in parts):
        raise refuse(f"{rules.where}.length.cut_first", cut_first, keys)


def _check_targets(targets: Targets, options: TextOptions, field: Field, rules: Rules) -> None:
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
            f"the policy {field.length.chosen} can pick a stretch with nothing to learn in some epochs. "
            "Set targets.if_none: keep, or length.policy: crop",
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


def _for_generation(options: TextOptions, field: Field, rules: Rules) -> Field:
    parts = options.parts
    if parts:
        answers = (at for at, part in enumerate(parts) if part.learn and part.key is not None)
        parts = parts[: max(answers, default=len(parts))]
        message = "the last learned part is left out, and no part comes before it"
        rules.need(any(part.key is not None for part in parts), "generate", message)
    if isinstance(field.outputs, Mapping):
        field = replace(field, outputs=FrozenMap({**field.outputs, "targets": None, "shift_labels": None}))  # type: ignore[arg-type]
    if field.length.cuts:  # a prompt ends in its question, so it loses its start
        keys = [part.key for part in parts or () if part.key is not None]
        first = TURNS if options.chat else keys[0] if len(keys) == 1 and not isinstance(keys[0], Each) else None
        cut_first = field.length.cut_first if field.length.cut_first in keys else first
        field = replace(field, length=replace(field.length, policy="crop", anchor="tail", cut_first=cut_first))
    options = replace(options, parts=parts, eos=False, targets=None)
    return replace(field, options=options, pad=replace(field.pad, side="left"))
