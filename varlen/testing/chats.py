"""A chat as tokens. Which of them are the assistant's is the chat format's word; the rest is worked out here."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass

import numpy as np

from varlen.errors import SampleError
from varlen.features.chat import Conversation, Message, add_text, read_messages, read_options, read_tools, with_pictures
from varlen.features.tokenizers import Tokenizer
from varlen.io.images.photos import Photo
from varlen.recipe.schema import Field
from varlen.testing.contract import MISSING, Contract


@dataclass(frozen=True)
class ChatTokens:
    """A chat's ids without the BOS and EOS that its template wrote, and positions among them."""

    head: tuple[int, ...]
    ids: np.ndarray
    learned: np.ndarray
    answer: np.ndarray
    cut_first: range
    exchanges: list[int] | None  # where a cut of whole exchanges may end
    alternative: range | None
    prompt: int
    pictures: list[tuple[range, Photo]]


def read_chat(contract: Contract, field: Field, sample: object, bos: int | None, eos: int | None) -> ChatTokens:
    """`bos` and `eos` are the ids that are special tokens where the template wrote them."""
    chat, parts = _conversation(contract, field, sample)
    try:
        [encoded] = contract.chat_format(field).encode([chat])
    except (UnicodeError, TypeError) as error:
        raise SampleError(f"it cannot be tokenized ({error})") from None
    ids = encoded.ids
    start = int(ids[:1] == [bos])
    last = _last_visible(contract.tokenizers[field.name], ids, start)
    own = slice(start, last if ids[last : last + 1] == [eos] else len(ids))

    def moved(steps: range) -> range:
        return range(max(steps.start - start, 0), min(steps.stop, own.stop) - start)

    texts = list(map(moved, encoded.messages))
    roles = [message.role for message in chat.messages]
    steps = np.array(ids[own], np.int64)
    alternative, shared = None, len(steps)
    if field.alternatives and (differing := parts.get(field.alternatives)) is not None:
        shared = texts[differing.start - 1].stop if differing.start else 0
        alternative = range(shared, texts[differing.stop].start if differing.stop < len(texts) else len(steps))
    cut_first, exchanges = range(0), None
    if field.length.cut_first == "turns":
        questions = [at for at, role in enumerate(roles) if role == "user" and (not at or roles[at - 1] != role)]
        exchanges = [texts[at].start for at in questions if alternative is None or texts[at].start < shared]
        cut_first = range(exchanges[0], exchanges[-1]) if exchanges else range(0)
    elif named := [parts[part.key] for part in field.parts or () if part.is_named(field.length.cut_first)]:
        spoken = [texts[at] for at in named[0] if roles[at] != "system"] or [range(0)]
        cut_first = range(spoken[0].start, spoken[-1].stop)
    return ChatTokens(
        head=tuple(ids[:start]),
        ids=steps,
        learned=encoded.learned[own],
        answer=np.isin(np.arange(len(ids)), encoded.answer or ())[own],
        cut_first=cut_first,
        exchanges=exchanges,
        alternative=alternative,
        prompt=encoded.prompt,
        pictures=list(zip(map(moved, encoded.pictures), chat.photos)),
    )


def _last_visible(tokenizer: Tokenizer | None, ids: list[int], start: int) -> int:
    """The place of the last id that is not white space."""
    places = range(len(ids) - 1, start, -1)
    return next((at for at in places if tokenizer and tokenizer.pieces([ids[at]])[0].strip()), len(ids))


def _conversation(contract: Contract, field: Field, sample: object) -> tuple[Conversation, dict[object, range]]:
    """The sample's chat, and the messages of each part by its key."""
    options = field.options.chat_options
    messages: list[Message] = [] if field.parts else read_messages(contract.need(sample, field.key))
    parts: dict[object, range] = {}
    for part in field.parts or ():
        start, value = len(messages), part.template
        if part.key is not None:
            value = contract.find(sample, part.key) if part.optional else contract.need(sample, part.key)
        if value is MISSING or value is None or (part.optional and isinstance(value, Sized) and not len(value)):
            pass
        elif part.role and isinstance(value, str):
            add_text(
                messages, part.role, value if part.key is None else value.join(part.template.split("{}")), part.learn
            )
            start = len(messages) - 1
        else:
            messages += read_messages(value, part.learn)
        parts.setdefault(part.key, range(start, len(messages)))
    if not messages:
        raise SampleError("it has no message")
    if field.name in contract.pictures:
        messages = with_pictures(messages, contract.named(sample, options.images), contract.root)
    tools = [] if options.tools is False else read_tools(contract.named(sample, options.tools))
    written = {name: list(value) if isinstance(value, tuple) else value for name, value in options.options.items()}
    chat = Conversation(messages, tools, written | read_options(contract.named(sample, "chat_template_kwargs")))
    if field.generate and not field.parts:
        chat = chat.without_answer()
    return (chat.learning_last() if options.learn == "last" else chat), parts
