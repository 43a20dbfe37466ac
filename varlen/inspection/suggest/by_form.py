"""For data of a known form: load the shipped recipe that the form names, and put the data's columns into it."""

from __future__ import annotations

from typing import Any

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
            found[r.CHOSEN] = found.pop(r.REPLY, None) or found.pop(r.CHAT)
    if not draft.model.name:
        for column in found.pop(r.PICTURES, ()):
            draft.leave_out(column, "a chat's pictures need the model's processor. Name it with --tokenizer", True)
    if languages := sorted(found.pop(r.LANGUAGES, ()), key=draft.columns.index):
        found[r.SOURCE], found[r.TARGET] = languages[:1], languages[1:2]
        draft.notes.append(f"Assumed: {languages[0].word} to {languages[1].word}. Swap the keys to reverse it.")
        for other in languages[2:]:
            draft.leave_out(other, "the recipe translates between the first two languages")
    for clip in found[r.RECORDING] + found[r.CLIP]:
        _confirm_speech(draft, found, clip)
    for mask in found.pop(r.ATTENTION_MASK, ()):
        draft.leave_out(mask, "a batch makes its own mask")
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
    texts = found[r.TRANSCRIPT] + [each for each in draft.texts() if each.is_prose and not each.has_word(_DESCRIPTIONS)]
    spoken = [
        text for text in texts if not is_too_long_to_say((text.examples[at], lasts.get(at)) for at in text.examples)
    ]
    found[r.TRANSCRIPT] = spoken[:1]
    for other in (each for each in spoken if each is not spoken[0]):
        if abs(other.characters - spoken[0].characters) < 0.3 * spoken[0].characters:
            draft.leave_out(other, f"the transcript is taken from {spoken[0].key!r}")


def fill(draft: Draft, recipe: str, found: Found) -> None:
    """Add the fields of a shipped recipe for which `found` has columns. Their limits are chosen later."""
    name = _variant(recipe, found, draft.model)
    shipped = load_recipe(name)
    written: dict[str, Any] = shipped.to_dict()
    draft.notes.append(f"It is made from a shipped recipe, whose comments say more: varlen recipes {name}")
    has_transcript = any(each.kind == "sequence_label" for each in shipped.fields.values())
    added: dict[str, list[FieldDraft]] = {}
    for own_name, options in written["fields"].items():
        options = {key: value for key, value in options.items() if key not in ("length", "outputs", "optional")}
        if "follows" in options:
            options["follows"] = added[options["follows"]][0]
        if "ctc" in options:
            options["ctc"] |= {"input": added[options["ctc"]["input"]][0]}
        added[own_name] = _Filler(draft, found, options).fields(own_name, _NAMES.get(name))
        policy = shipped.fields[own_name].length.chosen
        for each in added[own_name]:
            is_whole = policy in ("pad", "reject") and has_transcript  # half a sentence has no translation
            each.overflow = "split" if policy == "split" else "reject" if is_whole or found[r.PICTURES] else "cut"
    draft.complete = all(added[own_name] or each.optional for own_name, each in shipped.fields.items())
    if distinct := written["batching"].get("distinct"):
        draft.batching["distinct"] = [each for own_name in distinct for each in added[own_name]]
    if draft.model.family == "encoder" and name in ("summaries", "translation"):
        draft.doubts.append(
            f"{draft.fields[-1].columns[0].key!r} is a text to write, and the tokenizer is an encoder's, which writes "
            "none. Name that of a causal model or an encoder-decoder"
        )


class _Filler:
    """Rewrites the `options` of one shipped field for the data. A part for which it has no column is dropped."""

    def __init__(self, draft: Draft, found: Found, options: Options) -> None:
        self._draft, self._found, self._options = draft, found, options
        self._roles: dict[Column, Role] = {}  # of the columns that it reads, in their order
        self._set: list[Column] = []  # those that an option names instead

    def fields(self, own_name: str, joined_name: str | None) -> list[FieldDraft]:
        draft, options = self._draft, self._options
        options["kind"] = "text" if options["kind"] == "meta" else options["kind"]  # a caption is tokenized too
        is_pair, keys = "pair" in options, options.pop("pair", None) or [options.pop("key", own_name)]
        shipped = options.pop("parts", None) or [{"key": key} for key in keys]
        self._set_options()
        if any("learn" in part for part in shipped) and "chat" not in options:
            # A causal model learns the answer. Any other only scores it, as a reward model does.
            is_pair = draft.model.family != "causal"
            options |= {"eos": None} if is_pair else {"targets": {"objective": "causal"}}
        parts = [own for part in shipped if "key" in part for own in self._parts(part)]
        columns, roles = list(self._roles), list(dict.fromkeys(self._roles.values()))
        if not parts:
            return []
        if roles[0] in (r.POSITIVE, r.NEGATIVE):  # each is encoded by itself
            return [draft.add([each], roles[0].name, options | listed(each, draft)) for each in columns]
        if len(parts) > 1:
            options |= self._joined(parts, is_pair)
        elif isinstance(parts[0]["key"], dict):  # each alternative holds its prompt
            options |= {"parts": parts} if "role" in parts[0] else {"key": parts[0]["key"]}
            options.get("chat", {})["learn"] = "last"
        elif roles[0] is r.RIGHT_CHOICE:
            return self._right_choice(columns[0])
        field = draft.add(columns, " and ".join(role.name for role in roles), options)
        if "chat" in options:
            field.options["chat"] = options["chat"] or True
        if options["kind"] == "span":
            field.name = own_name
        elif len(columns) > 1:
            field.name = joined_name or "_".join(draft.name_of(each) for each in columns if not self._roles[each].judge)
        draft.take(self._set)
        return [field]

    def _set_options(self) -> None:
        """Name the columns that the field reads through an option, such as a chat's tools or a clip's offset."""
        options = self._options
        options |= {"chat": {}} if "chat" in options else {}
        options |= {"targets": {"objective": options["targets"]["objective"]}} if "targets" in options else {}
        whisper = options["tokenizer"].get("options", {}) if isinstance(options.get("tokenizer"), dict) else {}
        whisper |= {name: each["default"] for name, each in whisper.items()}
        for role, columns in self._found.items():
            group, *inner = role.setting.split(".")
            if not columns or not role.setting:
                continue
            if group == "tokenizer" and whisper:
                whisper[role.name] = {"key": columns[0].key, "default": whisper[role.name]}
            elif group in ("chat", "targets") and group in options:
                options[group][inner[0]] = columns[0].key
            elif group in ("offset", "duration", "channel") and options["kind"] == "audio":
                options[group] = {"key": columns[0].key} if inner else columns[0].key
            else:
                continue
            self._set.append(columns[0])

    def _take(self, key: str) -> list[Column]:
        own = {each: role for role in _ROLES[key] for each in self._found[role] if each not in self._set}
        own = {each: role for each, role in own.items() if each not in self._roles}
        self._roles |= own
        return list(own)

    def _parts(self, shipped: Options) -> list[Options]:
        """A part for each column at the shipped part's key, or one for all its alternatives."""
        is_chat, key = "chat" in self._options, shipped["key"]
        if isinstance(key, dict):
            names = key["each"] if isinstance(key["each"], list) else [key["each"]]
            columns = [each for name in names for each in self._take(name)]
            if len(names) == 1:
                columns = columns[:1] if columns[:1] and columns[0].type == "strings" else sorted(columns, key=_word)
            keys = [each.key for each in columns]
            choices = [({"each": keys if len(keys) > 1 else keys[0]}, columns[-1])] if columns else []
        else:
            choices = [(each.key, each) for each in self._take(key)]
        parts = []
        for key, column in choices:
            part, role = {"key": key}, self._roles[column]
            if column.type == "string" and is_chat:  # a plain text is one message, or goes on with the one before
                part |= {"role": shipped.get("role", "user")} | ({"template": "\n{}"} if role is r.CONTEXT else {})
            elif column.type == "string":  # the wording around a prompt is the model's, so none is assumed
                part["template"] = "{}\n"
            if shipped.get("learn") is False and self._options.get("targets"):
                part["learn"] = False
            if role is r.INSTRUCTION or (role.judge and self._draft.absent(column) and isinstance(key, str)):
                part["optional"] = True
            parts.append(part)
        return parts

    def _joined(self, parts: list[Options], is_pair: bool) -> Options:
        """Only an encoder's tokenizer has tokens of its own to put between two texts. Answer spans need a pair."""
        if is_pair and len(parts) == 2 and (self._draft.model.family == "encoder" or self._found[r.ANSWER_SPAN]):
            return {"pair": [part["key"] for part in parts]}
        return {
            "parts": [*parts[:-1], {key: parts[-1][key] for key in ("key", "role", "optional") if key in parts[-1]}]
        }

    def _right_choice(self, answer: Column) -> list[FieldDraft]:
        """The choices are numbered from 0 or from 1, or lettered. Some may never be the right one."""
        choices = self._found[r.CHOICES]
        count = choices[0].longest if choices[0].type == "strings" else len(choices)
        for first in "01Aa":
            classes = [chr(ord(first) + at) for at in range(count)]
            if set(map(str, answer.distinct)) <= set(classes):
                field = self._draft.add([answer], r.RIGHT_CHOICE.name, {"kind": "label"})
                if answer.type != "int" or first != "0":
                    field.options |= {"classes": classes, "class_numbers": "names"}
                return [field]
        self._draft.leave_out(answer, "it should hold the number or the letter of the right choice", doubt=True)
        return []


def _word(column: Column) -> str:
    return column.word


def listed(column: Column, draft: Draft) -> Options:
    """For a column of lists, the options that give a row for each item."""
    if column.type not in ("strings", "records", "clips"):
        return {}
    each = f"{column.key}.*.text" if column.type == "records" else column.key
    return {"key": {"each": each}, "optional": True if draft.absent(column) else None}
