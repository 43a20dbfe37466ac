"""Conversations, and pairs of a chosen and a rejected answer."""

from __future__ import annotations

from typing import cast

from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import FieldDraft, Options, RecipeDraft
from varlen.inspection.suggest.jobs.texts import prompt_columns, prompt_parts
from varlen.inspection.suggest.survey import ColumnSurvey, mostly
from varlen.inspection.suggest.values import first_role

_CAUSAL = {"objective": "causal"}
_OPENING_ROLES = ("system", "developer", "user", "human")


def _opens_chat(column: ColumnSurvey) -> bool:
    """Whether its messages start a conversation, and do not answer one."""
    return mostly([role in _OPENING_ROLES for role in map(first_role, column.examples.values()) if role])


def _asks(column: ColumnSurvey) -> bool:
    """Whether its conversations end with the user's message, and so wait for an answer."""
    chats = [value for value in column.examples.values() if isinstance(value, list | tuple) and value]
    return _opens_chat(column) and mostly([first_role(chat[-1]) in _OPENING_ROLES for chat in chats])


def _part(column: ColumnSurvey, role: str) -> Options:
    """A part of a chat. A plain text is one message, and needs a role."""
    return {"key": column.key, **({"role": role} if column.form == "string" else {})}


def _prompt_parts(draft: RecipeDraft) -> tuple[list[ColumnSurvey], list[Options]]:
    """The prompt for answers that stand in other columns: messages, or else plain texts."""
    prompts = list(filter(_opens_chat, draft.find_all(names.ANY, "chat", "message")))[:1]
    prompts = prompts or [each for each in prompt_columns(draft, "string") if not names.SYSTEM(each.word)]
    optional = {each: {"optional": True} if draft.absent(each) and len(prompts) > 1 else {} for each in prompts}
    return prompts, [{**_part(each, "user"), "learn": False, **optional[each]} for each in prompts]


def conversation(draft: RecipeDraft) -> None:
    """One list of messages, or a prompt and a completion of which at least one is messages."""
    found = draft.find_all(names.ANY, "chat", "message")
    if not found:
        return
    openings = sorted(filter(_opens_chat, found), key=lambda column: -column.characters)
    answers = [each for each in found if each not in openings and not any(map(each.repeats, openings[:1]))]
    if openings and _asks(openings[0]):
        answers += draft.find_all(names.ANSWER, "string")
    prompts, parts = _prompt_parts(draft)
    if answers and prompts:
        parts.append(_part(answers[0], "assistant"))
        field = _add_chat(draft, "chat", "prompt and completion", [*prompts, answers[0]], {}, parts=parts)
        field.notes.append("The prompt's messages and the completion's are joined, and the completion is learned.")
    elif openings and _asks(openings[0]) and names.PROMPT(openings[0].word):
        field = _add_chat(draft, draft.name_of(openings[0]), "chat", openings[:1], {}, key=openings[0].key)
        del field.options["targets"]
        field.options["generate"], field.overflow = True, "head"
        field.notes.append("The prompts have no answers, so nothing is learned. A batch is for model.generate.")
    else:
        column = (openings or found)[0]
        field = _add_chat(draft, draft.name_of(column), "chat", [column], {}, key=column.key)
        field.notes.append("Every assistant turn is learned. For the last alone, say chat: {learn: last}.")
    for other in draft.find_all(names.ANY, "chat", "message"):
        if not any(map(other.repeats, field.columns)):
            draft.leave_out(other, "it holds messages too, whose place in the chat is not known", doubt=True)


def _add_chat(
    draft: RecipeDraft, name: str, found: str, columns: list[ColumnSurvey], chat: Options, **source: object
) -> FieldDraft:
    options: Options = {"tokenizer": draft.model.tokenizer if draft.model.named else "bytes_chat"}
    if tools := draft.find(names.TOOLS, "string", "strings", "records"):
        chat = {**chat, "tools": tools.key}
    pictures = draft.find(names.ANY, "image", "images") if draft.model.named else None
    if pictures:
        chat, options = {**chat, "images": pictures.key}, {"processor": draft.model.tokenizer}
    system = draft.find(names.SYSTEM, "string")
    if system and not any(map(system.repeats, columns)):
        parts = cast(list[Options], source.get("parts") or [{"key": source["key"]}])
        source, columns = {"parts": [{**_part(system, "system"), "optional": True}, *parts]}, [*columns, system]
    options |= {**source, "chat": chat or True, "targets": _CAUSAL}
    read = [tools, pictures, *draft.find_all("chat_template_kwargs".__eq__, "record", "string")]
    field = draft.join(name, found, [*columns, *filter(None, read)], draft.model.unit, kind="text", **options)
    field.overflow, draft.complete = "head" if pictures else "crop", True
    for column in draft.find_all(names.ANY, "image", "images"):
        draft.leave_out(column, "a chat's pictures need the model's processor. Name it with --tokenizer", doubt=True)
    return field


def preferences(draft: RecipeDraft) -> None:
    """Two answers to one prompt, as messages or as texts."""
    for forms in (("chat", "message"), ("string",), ("ints",)):
        chosen, rejected = draft.find(names.CHOSEN, *forms), draft.find(names.REJECTED, *forms)
        if chosen and rejected and chosen is not rejected:
            break
    else:
        return
    draft.take([chosen, rejected])
    each: Options = {"each": [chosen.key, rejected.key]}
    asked = any(map(_asks, draft.find_all(names.ANY, "chat")))
    if chosen.form == "ints" or (chosen.form == "string" and not asked):
        field = _text_preferences(draft, chosen, rejected, each)
    elif _opens_chat(chosen):
        field = _add_chat(draft, "answers", "preference pairs", [chosen, rejected], {"learn": "last"}, key=each)
    else:
        prompts, parts = _prompt_parts(draft)
        if not prompts:
            draft.doubts.append(f"{chosen.key!r} holds answers, and no column was recognised as their prompt")
        parts.append(_part(chosen, "assistant") | {"key": each})
        columns = [*prompts, chosen, rejected]
        field = _add_chat(draft, "answers", "preference pairs", columns, {}, parts=parts)
    field.rows, field.overflow, draft.complete = 2, "head", True
    field.notes.append("A batch has all chosen rows, then all rejected ones: chunk(2) separates them.")


def _text_preferences(draft: RecipeDraft, chosen: ColumnSurvey, rejected: ColumnSurvey, each: Options) -> FieldDraft:
    prompts = prompt_columns(draft, chosen.form) or draft.texts(chosen.form)[:1]
    prompts = [prompt for prompt in prompts if not prompt.repeats(chosen)]  # else each answer holds it already
    source: Options = {"parts": [*prompt_parts(draft, prompts), {"key": each}]} if prompts else {"key": each}
    if draft.model.family == "causal":
        source |= {"eos": True, "targets": _CAUSAL} if chosen.form == "string" else {"targets": _CAUSAL}
    elif len(prompts) == 1:  # a reward model
        source = {"pair": [prompts[0].key, each]}
    options, columns = {"kind": "text", **draft.tokenizer_for(chosen), **source}, [*prompts, chosen, rejected]
    field = draft.join("answers", "preference pairs", columns, draft.unit_of(chosen), **options)
    if "parts" in source:
        field.cut_prompt_first(prompts, chosen)
    return field
