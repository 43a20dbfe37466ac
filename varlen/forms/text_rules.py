"""When a column beside a text, a prompt or a chat matters. Each rule judges one sample whose column is not used."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from operator import itemgetter
from typing import Any

import numpy as np

from varlen._util.arrays import as_array
from varlen.collate.field import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError
from varlen.forms.cells import Cell, Problem, is_contained, speakers, strings_in
from varlen.io.ragged import Ragged
from varlen.kinds.classes import IGNORED_ID


def is_chat(member: CompiledField) -> bool:
    return bool(member.field.option("chat"))


def is_joined(member: CompiledField) -> bool:
    """Whether it has several texts in a row, or several rows for a sample."""
    return any(map(member.field.option, ("parts", "pair", "chat"))) or bool(member.field.alternatives)


def is_plain_text(member: CompiledField) -> bool:
    """Whether the model reads it as one text or one list of ids."""
    return member.leads and member.kind.tokenized and not member.kind.holds_labels and not is_joined(member)


def learns(pipeline: Pipeline) -> bool:
    """Whether a batch has anything to compute a loss from."""
    members = pipeline.fields.values()
    return any(each.targets or each.kind.holds_labels or each.field.output_key("learned") for each in members)


def unseen(cell: Cell) -> Problem | None:
    """A part of the model's input. It counts as used where its text stands in what the recipe reads."""
    field, read, chat_key = cell.field, cell.texts_read(), cell.role.setting.removeprefix("chat.")
    if getattr(field.option("chat"), chat_key, None) is False:  # as in `chat.tools: false`: it is unused on purpose
        return None
    if (isinstance(cell.value, str) or not chat_key) and is_contained(cell.value, read):
        return None
    if chat_key and is_chat(cell.member):
        remedy = f"Set {cell.setting}"
    elif chat_key in ("tools", "images"):
        remedy = f"Use a chat recipe, such as chat_alpaca, with {cell.setting}"
    else:
        remedy = _as_first_part(cell)
    if chat_key == "images":
        remedy += ", and name a vision-language model as the field's processor"
    return cell.problem(f"holds the {cell.role.name}, which the model would not see", remedy)


def _as_first_part(cell: Cell) -> str:
    field, is_text = cell.field, isinstance(cell.value, str)
    if not is_text and not is_chat(cell.member) and any(strings_in(cell.value)):
        return f"Use a chat recipe, such as chat_alpaca, with the first part {{key: {cell.column}, optional: true}}"
    role = ", role: user" if is_chat(cell.member) and is_text else ""
    learn = ", learn: false" if learns(cell.pipeline) and cell.member.targets else ""
    part = f"{{key: {cell.column}{role}{learn}, optional: true}}"
    if field.option("parts"):
        return f"Add {part} to fields.{field.name}.parts, where the model should read it"
    keys = [f"{{key: {each.key}}}" for each in field.inputs if each.positional and isinstance(each.key, str)]
    return f"Read both in one field, as in fields.{field.name}.parts: [{', '.join([part, *(keys or ['{key: ...}'])])}]"


def missing_prompt(cell: Cell) -> Problem | None:
    """Ids, and messages with a question of their own, may hold the prompt already."""
    read = cell.texts_read()
    return unseen(cell) if any(strings_in(read)) and all("user" not in speakers(each) for each in read) else None


def missing_system(cell: Cell) -> Problem | None:
    """A system message among the messages overrides the column, as in LLaMA-Factory."""
    return unseen(cell) if all("system" not in speakers(each) for each in cell.texts_read()) else None


def missing_second_text(cell: Cell) -> Problem | None:
    if (problem := missing_prompt(cell)) and is_plain_text(cell.member):
        remedy = f"Read both with fields.{cell.field.name}.pair: [{cell.field.key}, {cell.column}]"
        return cell.problem("holds the second text, which the model would not see", remedy)
    return problem


def missing_answer(cell: Cell) -> Problem | None:
    read = cell.texts_read()
    if not learns(cell.pipeline) or not read or speakers(read[-1])[-1:] != ["user"]:
        return None
    remedy = f"Read the messages and then {{key: {cell.column}, role: assistant}} as fields.{cell.field.name}.parts"
    return cell.problem("holds the answer to the chat's last message, which would not be learned", remedy)


def missing_media(cell: Cell) -> Problem | None:
    """`audios` and `videos` belong to the prompt. A lone `audio` or `video` may only say where the text came from."""
    placeholder = f"<{cell.column.lower()}>"
    if not cell.column.lower().endswith("s") and not any(placeholder in each for each in strings_in(cell.texts_read())):
        return None
    remedy = (
        "varlen does not put sound or video into a chat. Remove such samples, or give them to the model in a field "
        f"of their own: {{kind: {'audio' if 'audio' in placeholder else 'image'}, key: {_key(cell)}, optional: true}}"
    )
    return cell.problem("holds sound or video, which the model would not get", remedy)


def _key(cell: Cell) -> str:
    """The key that reads the cell: one value, or each of a list of texts or of titled passages."""
    if isinstance(cell.value, list | tuple | np.ndarray):
        is_titled = hasattr(cell.value[0], "keys") and "text" in cell.value[0]
        return f"{{each: {cell.column}.*.text}}" if is_titled else f"{{each: {cell.column}}}"
    return cell.column


def missing_objects(cell: Cell) -> Problem | None:
    if not any("<bbox>" in each or "<ref-object>" in each for each in strings_in(cell.texts_read())):
        return None
    remedy = "Write the names and boxes into the messages, in your model's notation"
    return cell.problem("holds what <bbox> and <ref-object> stand for, so these tags would be learned as text", remedy)


def _is_false(cell: Cell) -> bool:
    """A 0 is false only among ones. Among other numbers it is a class."""
    value = cell.value.tolist() if hasattr(cell.value, "tolist") else cell.value
    if type(value) in (int, float):
        numbers = (float(each) for each in cell.values_of(cell.column) if getattr(each, "real", None) is not None)
        return value == 0 and {each for each in numbers if each == each} == {0, 1}
    items = value if isinstance(value, list) else [value]
    return any(each is False or (isinstance(each, str) and each.strip().lower() == "false") for each in items)


def unwanted_answer(cell: Cell) -> Problem | None:
    if not learns(cell.pipeline) or not _is_false(cell):
        return None
    remedy = (
        f"Keep only the samples in which it is true. For a loss that needs both kinds, such as KTO's, add the field "
        f"{cell.column}: {{kind: label}}"
    )
    return cell.problem("is false, which marks an unwanted answer, and the recipe would learn that answer", remedy)


def unrelated_passage(cell: Cell) -> Problem | None:
    remedy = f"Keep only the samples in which it is 1, or add the field {cell.column}: {{kind: label}}"
    return cell.problem("says that the passage does not fit its query", remedy) if _is_false(cell) else None


def unused_rejected(cell: Cell) -> Problem:
    """A recipe that names the chosen answer alone is for supervised fine-tuning on it, which is usual."""
    remedy = f"To train on pairs, read both answers with {{each: [CHOSEN, {cell.column}]}}"
    return cell.problem("holds rejected answers, which no field reads", remedy, "warning")


def missing_rejected(cell: Cell) -> Problem | None:
    remedy = f"Use the recipe chat_preferences, with fields.input_ids.parts.1.key.each: [messages, {cell.column}]"
    cause = "holds a rejected answer, so the sample is a preference pair, of which the recipe reads one half"
    return cell.problem(cause, remedy) if learns(cell.pipeline) else None


def missing_negatives(cell: Cell) -> Problem:
    remedy = f"Read it in a text field of its own, with key: {_key(cell)} and optional: true"
    return cell.problem("holds negative passages, which would not be trained on", remedy)


def missing_choice(cell: Cell) -> Problem | None:
    listed = (member.field.alternatives for member in cell.pipeline.fields.values())
    if not isinstance(cell.value, str) or not any(each and not each.counted for each in listed):
        return None
    return cell.problem("holds a choice, which the model would not see", "Add it to the list of keys under each")


def has_ignored_ids(values: Sequence[Any]) -> bool:
    if isinstance(values, Ragged):
        return bool((values.flat() == IGNORED_ID).any())
    return any(type(each) is not list or IGNORED_ID in each for each in values)


def has_padding(values: Sequence[Any]) -> bool:
    """Padding lies at a mask's ends."""
    if isinstance(values, Ragged):
        return not values.flat().all()
    try:
        return not (all(map(itemgetter(0), values)) and all(map(itemgetter(-1), values)))
    except (LookupError, TypeError, ValueError, RuntimeError):  # empty, absent, or of another shape
        return True


def numbers_in(value: object) -> np.ndarray:
    """A list of numbers as an array. Empty for any other value."""
    try:
        numbers = as_array(value)
    except SampleError:
        return np.ones(0)
    return numbers if numbers.ndim == 1 else np.ones(0)


def _is_for_each_id(cell: Cell, numbers: np.ndarray) -> bool:
    """Beside a text, the numbers are for another tokenizer's ids."""
    ids = cell.beside(cell.field.input_keys[0])
    return isinstance(ids, Sized) and not isinstance(ids, str) and len(ids) == len(numbers)


def unused_supervision(cell: Cell) -> Problem | None:
    """Ready labels, or a loss mask."""
    targets, numbers = cell.member.targets, numbers_in(cell.value)
    unlearned = IGNORED_ID if cell.role.setting == "targets.given" else 0
    if unlearned not in numbers or cell.field.option("generate") or (targets and targets.source):
        return None
    harm = "the recipe would learn every token, the prompt too" if targets else "the batch has no targets"
    is_refused = targets and targets.objective == "causal" and _is_for_each_id(cell, numbers)
    return cell.problem(f"says which tokens to learn, and {harm}", level="error" if is_refused else "warning")


def padded_ids(cell: Cell) -> Problem | None:
    if (mask := numbers_in(cell.value)).all() or not _is_for_each_id(cell, mask):
        return None
    cause = f"hides {len(mask) - np.count_nonzero(mask)} of {len(mask)} ids as padding, which the batch would call real"
    return cell.problem(cause, "Tokenize with padding=False: varlen pads each batch itself")
