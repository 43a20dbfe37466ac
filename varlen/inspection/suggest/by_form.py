"""For data of a known form: load the shipped recipe that the form names, and put the data's columns into it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from varlen.forms import roles as r
from varlen.forms.audio_rules import ROUNDING, is_too_long_to_say, seconds
from varlen.forms.cells import Role, speakers
from varlen.inspection.suggest.draft import Draft, FieldDraft
from varlen.inspection.suggest.reading import Model, Options
from varlen.inspection.survey import Column, Found, mostly
from varlen.recipe.loading import load_recipe

# The keys that the shipped recipes read, and the roles whose columns take the place of each, in the order of reading.
_ROLES_AT = {
    "messages": [r.CHAT],
    "system": [r.SYSTEM],
    "history": [r.HISTORY],
    "instruction": [r.PROMPT],
    "input context": [r.CONTEXT],
    "prompt conversations source": [r.SYSTEM, r.HISTORY, r.PROMPT, r.SOURCE, r.OPENING, r.CHAT, r.CONTEXT],
    "output completion target": [r.ANSWER, r.REPLY, r.TARGET],
    "chosen": [r.CHOSEN],
    "rejected": [r.REJECTED, r.OTHER_ANSWER],
    "query": [r.INSTRUCTION, r.QUERY],
    "positive": [r.POSITIVE],
    "negatives": [r.NEGATIVE],
    "question": [r.BACKGROUND, r.QUESTION, r.CONTINUATION],
    "choices": [r.CHOICES],
    "answers entities": [r.ANSWER_SPAN, r.ENTITIES],
    "text sentence1 input_ids": [r.TEXT, r.IDS, r.TRANSCRIPT, r.CAPTION],
    "sentence2": [r.SECOND_TEXT],
    "label score": [r.LABEL, r.RIGHT_CHOICE],
    "audio image": [r.RECORDING, r.CLIP, r.PICTURE],
}
_ROLES = {key: roles for keys, roles in _ROLES_AT.items() for key in keys.split()}
# What a field of several columns is called, by its recipe. Any other is called after its columns.
_NAMES = {"chat_alpaca": "chat", "chat_completion": "chat", "preferences": "answers", "chat_preferences": "answers"}
_NAMES |= {"multiple_choice": "choices", "question_answering": "question_passage", "text_pairs": "pair"}
_NOTES = {
    "alpaca instruct": "Only the answer is learned. Put your model's prompt format in the templates.",
    "preferences chat_preferences": "A batch has all chosen rows, then all rejected ones: chunk(2) separates them.",
    "multiple_choice": "Each choice is a row: sample by sample from a list, and choice by choice from columns.",
    "speech_ctc text_lines": "Under ctc, the alphabet is this data's own. Set ctc.subsampling to your model's stride.",
    "whisper": "Assumed: unless a column names its language, the speech is English.",
}
_DESCRIPTIONS = "report caption description summary note question prompt instruction translation"
_MESSAGES = ("chat", "message")


def _variant(recipe: str, found: Found, model: Model) -> str:
    """The shipped recipe that does the job of `recipe` for this model, and for columns of these types."""
    has_messages = any(each.type in _MESSAGES for columns in found.values() for each in columns)
    is_chat = has_messages or found[r.HISTORY] or found[r.TOOLS] or found[r.PICTURES]
    texts = found[r.SOURCE] + found[r.TARGET]
    shapes = [shape.sizes for picture in found[r.PICTURE] for shape in picture.shapes.values() if shape.sizes]
    variants: list[tuple[object, dict[str, str]]] = [
        (is_chat, {"alpaca": "chat_alpaca", "instruct": "chat_completion", "preferences": "chat_preferences"}),
        (found[r.CHOSEN], {"chat": "chat_preferences"}),
        (found[r.REPLY] or found[r.OPENING] or found[r.HISTORY], {"chat": "chat_completion"}),
        (model.family != "causal", {"alpaca": "summaries", "instruct": "summaries"}),
        (model.family == "encoder", {"pretraining": "masked_tokens"}),
        (model.name and model.family == "causal" and texts and texts[0].type != "strings", {"translation": "instruct"}),
        (texts and texts[0].characters > 3.5 * texts[1].characters, {"translation": "summaries"}),
        (not model.name, {"text_pairs": "text_similarity"}),
        (mostly(width > 3 * height for *_, height, width in shapes), {"diffusion_buckets": "text_lines"}),
        (not found[r.TRANSCRIPT], {"speech_ctc": "spoken_digits"}),
        (recipe == "speech_ctc" and model.media_input == "input_values", {"speech_ctc": "wav2vec2_ctc"}),
        (recipe == "speech_ctc" and model.media_input == "input_features", {"speech_ctc": "whisper"}),
    ]
    return next((instead[recipe] for applies, instead in variants if applies and recipe in instead), recipe)


def confirm_roles(draft: Draft, found: Found) -> bool:
    """Keep the columns whose values bear their names out. False if the data is not of its form after all."""
    main = found[r.CHAT] + found[r.PROMPT] + found[r.CHOSEN] + found[r.QUESTION]
    if found[r.CHOSEN] and not found[r.OPENING]:  # a prompt under another name
        found[r.OPENING] = [each for each in draft.texts() if not any(each in own for own in found.values())][:1]
    for role in r.OPENING, r.CONTEXT, r.BACKGROUND, r.CONTINUATION:  # what another column repeats is not read twice
        found[role] = [each for each in found[role] if not any(map(each.is_in, main))]
    for chat in found[r.CHAT]:
        if any("user" in speakers(each) for each in chat.examples.values()):
            found[r.OPENING] = []
        if not awaits_answer(chat):
            found[r.REPLY] = [each for each in found[r.REPLY] if each.type in _MESSAGES and not each.is_in(chat)]
        if found[r.OTHER_ANSWER]:  # ms-swift's pair: the chosen answer, by itself or in its chat, and another one
            found[r.CHOSEN] = found.pop(r.REPLY, []) or found.pop(r.CHAT)
    for column in () if draft.model.name else found[r.PICTURES]:
        draft.leave_out(column, "a chat's pictures need the model's processor. Name it with --tokenizer", doubt=True)
    if found[r.CHOICES]:
        _confirm_choices(draft, found)
    if languages := sorted(found.pop(r.LANGUAGES, ()), key=draft.columns.index):
        found[r.SOURCE], found[r.TARGET] = languages[:1], languages[1:2]
        draft.notes.append(f"Assumed: {languages[0].word} to {languages[1].word}. Swap the keys to reverse it.")
        for other in languages[2:]:
            draft.leave_out(other, "the recipe translates between the first two languages")
    for clip in found[r.RECORDING] + found[r.CLIP]:
        _confirm_speech(draft, found, clip)
    for ids in found[r.IDS]:
        labels = [each for each in found[r.READY_LABELS] if mostly(_copies(*pair) for pair in each.beside(ids))]
        found[r.READY_LABELS], found[r.LOSS_MASK] = labels, [] if labels else found[r.LOSS_MASK]
        return bool(labels or found[r.LOSS_MASK])
    for source in found[r.SOURCE]:
        return source.type == "string" or not source.runs_beside(found[r.TARGET][0])  # else, a tag for each word
    return not found[r.LABEL] or bool(found[r.SECOND_TEXT])  # a labelled text may have any other beside it


def awaits_answer(column: Column) -> bool:
    return mostly(speakers(chat)[-1:] == ["user"] for chat in column.examples.values())


def _copies(labels: list[int], ids: list[int]) -> bool:
    return len(labels) == len(ids) and all(label in (-100, each) for label, each in zip(labels, ids))


def _confirm_speech(draft: Draft, found: Found, clip: Column) -> None:
    """Times count if they name a stretch of the recording, and a transcript if it can be spoken in that."""
    lasts = {row: shape.seconds for row, shape in clip.shapes.items() if shape.seconds}
    offsets, durations = (found[role][0].examples if found[role] else {} for role in (r.OFFSET, r.DURATION))
    is_inside = mostly(seconds(offsets.get(at)) + seconds(durations.get(at)) <= lasts[at] + ROUNDING for at in lasts)
    if is_inside and (offsets or any(0 < seconds(durations.get(at)) < 0.9 * lasts[at] - ROUNDING for at in lasts)):
        lasts |= durations
        if not durations and any(each.has_word("end") for each in draft.free):
            draft.doubts.append("a segment needs its duration, not its end. Add a column duration of end minus start")
    else:
        for column in found.pop(r.OFFSET, []) + found.pop(r.DURATION, []):
            draft.leave_out(column, "it names no stretch of the recording")
    if all(shape.channels == 1 for shape in clip.shapes.values()):
        found[r.CHANNEL] = []
    found[r.TASK] = [each for each in found[r.TASK] if each.distinct <= {"transcribe", "translate"}]
    spoken = [
        text
        for text in found[r.TRANSCRIPT] + [each for each in draft.texts() if each.is_prose]
        if not text.has_word(_DESCRIPTIONS)
        and not is_too_long_to_say((text.examples[at], lasts.get(at)) for at in text.examples)
    ]
    found[r.TRANSCRIPT] = spoken[:1]
    for other in (each for each in spoken if each is not spoken[0]):
        if abs(other.characters - spoken[0].characters) < 0.3 * spoken[0].characters:
            draft.leave_out(other, f"the transcript is taken from {spoken[0].key!r}")


def _confirm_choices(draft: Draft, found: Found) -> None:
    """The choices are numbered from 0 or from 1, or lettered. Some may never be the right one."""
    choices, answer = found[r.CHOICES], found[r.RIGHT_CHOICE][0]
    is_list = choices[0].type == "strings"
    found[r.CHOICES] = choices[:1] if is_list else sorted(choices, key=lambda each: each.word)
    orders = (
        [chr(ord(first) + at) for at in range(choices[0].longest if is_list else len(choices))] for first in "01Aa"
    )
    answer.classes = next((each for each in orders if set(map(str, answer.distinct)) <= set(each)), [])
    if not answer.classes:
        draft.leave_out(found[r.RIGHT_CHOICE].pop(), "it should hold the right choice's number or letter", doubt=True)


def fill(draft: Draft, recipe: str, found: Found) -> None:
    """Add the fields of a shipped recipe for which `found` has columns. Their limits are chosen later."""
    name = _variant(recipe, found, draft.model)
    shipped = load_recipe(name)
    written: Options = shipped.to_dict()
    draft.notes.append(f"It is made from a shipped recipe. For its comments, run: varlen recipes {name}")
    draft.notes += [note for names, note in _NOTES.items() if name in names.split()]
    has_transcript = any(each.kind == "sequence_label" for each in shipped.fields.values())
    added: dict[str, list[FieldDraft]] = {}
    for own_name, options in written["fields"].items():
        options = {key: value for key, value in options.items() if key not in ("length", "outputs", "optional")}
        for holder, key in (options, "follows"), (options.get("ctc", {}), "input"):
            if key in holder:
                holder[key] = added[holder[key]][0]
        added[own_name] = _fields(draft, {role: own for role, own in found.items() if own}, own_name, options)
        policy = shipped.fields[own_name].length.chosen
        # Half a sentence has no translation, and a cut could take the picture that a chat is about.
        is_whole = (policy in ("pad", "reject") and has_transcript) or found[r.PICTURES]
        for each in added[own_name]:
            each.overflow = "split" if policy == "split" else "reject" if is_whole else "cut"
            each.name = (
                own_name if each.kind == "span" else _NAMES.get(name, each.name) if each.columns[1:] else each.name
            )
    draft.complete = all(added[own_name] or each.optional for own_name, each in shipped.fields.items())
    if distinct := written["batching"].get("distinct"):
        draft.batching["distinct"] = [each for own_name in distinct for each in added[own_name]]


class _Part(NamedTuple):
    """One part of a field, and the columns that it reads: one, or its alternatives."""

    options: Options
    role: Role
    columns: list[Column]


def _fields(draft: Draft, left: dict[Role, list[Column]], name: str, options: Options) -> list[FieldDraft]:
    """What one shipped field becomes. It takes its columns from `left`, and drops a part for which there is none."""
    options["kind"] = "text" if options["kind"] == "meta" else options["kind"]  # a caption is tokenized too
    is_pair, keys = "pair" in options, options.pop("pair", None) or [options.pop("key", name)]
    shipped = options.pop("parts", None) or [{"key": key} for key in keys]
    if any("learn" in part for part in shipped) and "chat" not in options:
        # A causal model learns the answer. Any other only scores it, as a reward model does.
        is_pair = draft.model.family != "causal"
        options |= {"eos": None} if is_pair else {"targets": {"objective": "causal"}}
    _set_options(draft, left, options)
    parts = [each for own in shipped if "key" in own for each in _parts(draft, left, own, options)]
    if not parts:
        return []
    columns, last = [column for part in parts for column in part.columns], parts[-1].options
    if parts[0].role in (r.POSITIVE, r.NEGATIVE):  # each is encoded by itself
        return [draft.add([each], parts[0].role.name, options | draft.listed(each)) for each in columns]
    for key in "learn", "template":  # the last part is the answer
        last.pop(key, None)
    # Only an encoder's tokenizer has tokens of its own to put between two texts. Answer spans need a pair.
    if is_pair and len(parts) == 2 and (draft.model.family == "encoder" or r.ANSWER_SPAN in left):
        options["pair"] = [part.options["key"] for part in parts]
    elif len(parts) > 1 or "role" in last:
        options["parts"] = [part.options for part in parts]
    elif len(columns) > 1:
        options["key"] = last["key"]
    if "chat" in options and len(parts) == 1 < len(columns):  # each alternative holds its prompt
        options["chat"]["learn"] = "last"
    field = draft.add(columns, " and ".join(dict.fromkeys(part.role.name for part in parts)), options)
    field.name = "_".join(draft.name_of(part.columns[0]) for part in parts if not part.role.judge) or field.name
    return [field]


def _set_options(draft: Draft, left: dict[Role, list[Column]], options: Options) -> None:
    """Name the columns that a field reads through an option, such as a chat's tools or a clip's offset."""
    holders = dict.fromkeys(("offset", "duration", "channel"), options) if options["kind"] == "audio" else {}
    if "chat" in options:
        holders["chat"] = options["chat"] = {}
    if "targets" in options:
        holders["targets"] = options["targets"] = {"objective": options["targets"]["objective"]}
    if isinstance(tokenizer := options.get("tokenizer"), dict) and "options" in tokenizer:  # Whisper's
        holders["tokenizer"] = tokenizer["options"] = {
            key: each["default"] for key, each in tokenizer["options"].items()
        }
    for role in list(left):
        path = role.setting.removesuffix(".key").split(".")
        if path[0] in holders:
            key = left[role][0].key
            holders[path[0]][path[-1]] = {"key": key} if role.setting.endswith(".key") else key
            draft.take(left.pop(role)[:1])


def _parts(draft: Draft, left: dict[Role, list[Column]], shipped: Options, field: Options) -> Iterator[_Part]:
    """A part for each column at the shipped part's key, or one for all of its alternatives."""
    has_alternatives = isinstance(shipped["key"], dict)
    names = shipped["key"]["each"] if has_alternatives else shipped["key"]
    roles = [role for name in ([names] if isinstance(names, str) else names) for role in _ROLES[name]]
    taken = [(role, column) for role in roles for column in left.pop(role, ())]
    for group in [taken] if has_alternatives and taken else [[each] for each in taken]:
        (role, column), keys = group[-1], [each.key for _, each in group]
        part: Options = {"key": {"each": keys if keys[1:] else keys[0]} if has_alternatives else column.key}
        if column.type == "string" and "chat" in field:  # a plain text is one message, or goes on with the one before
            part |= {"role": shipped.get("role", "user")} | ({"template": "\n{}"} if role is r.CONTEXT else {})
        elif column.type == "string":  # the wording around a prompt is the model's, so none is assumed
            part["template"] = "{}\n"
        is_learned = role is r.HISTORY and r.CHOSEN not in left  # its answers count, except in a preference pair
        if shipped.get("learn") is False and "targets" in field and not is_learned:
            part["learn"] = False
        if role is r.INSTRUCTION or (role.judge and draft.absent(column) and not has_alternatives):
            part["optional"] = True
        yield _Part(part, role, [each for _, each in group])
