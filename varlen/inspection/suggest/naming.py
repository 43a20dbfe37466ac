"""The names of the suggested fields and of their outputs."""

from __future__ import annotations

from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import FieldDraft, RecipeDraft

_MAIN_LABELS = ("labels", "label", "ner_tags", "tags", "upos", "target")


def settle_names(draft: RecipeDraft) -> None:
    """Put the fields in the order of their columns, and give each a name that no other key of the batch has."""
    order = {column: at for at, column in enumerate(draft.columns)}
    draft.fields.sort(key=lambda field: order[field.columns[0]])
    if draft.model.named:
        _name_for_transformers(draft)
    taken = {f"{field.name}_{extra}" for field in draft.fields for extra in ("mask", "lengths", "present", "counts")}
    taken |= {"labels" for field in draft.fields if "targets" in field.options}
    for field in draft.fields:
        while field.name in taken:
            _rename(draft, field, f"{field.name}_column")
        taken.add(field.name)
    for field in draft.fields:
        if field.options.get("key", field.name) in (None, field.name):
            field.options.pop("key", None)


def _name_for_transformers(draft: RecipeDraft) -> None:
    """`model(**batch)` takes one input, one `labels` and nothing else."""
    texts = [field for field in draft.fields if field.kind == "text"]
    sounds = [field for field in draft.fields if field.kind == "audio" and "processor" in field.options]
    inputs = [(field, str(draft.model.audio_input)) for field in sounds[:1]] or [
        (each, "input_ids") for each in texts[:1]
    ]
    for field in texts[0 if sounds else 1 :]:
        stem = field.name.removesuffix("_input_ids")
        _rename(draft, field, f"{stem}_input_ids")
        field.options["outputs"] = {"mask": f"{stem}_attention_mask", "lengths": None}
    for field, name in inputs:
        _rename(draft, field, name)
        field.options["outputs"] = "huggingface"
    targets = [field for field in draft.fields if field.is_target]
    if not inputs or not targets:
        return
    targets.sort(key=_least_like_the_target)
    if "targets" not in targets[0].options and targets[0].kind != "span":
        _rename(draft, targets[0], "labels")
        if targets[0].kind == "sequence_label" and "follows" not in targets[0].options:
            targets[0].options["outputs"] = "huggingface"
    unsure = targets[0].found == "label" and not names.LABEL(targets[0].columns[0].word)
    for field in (each for each in targets[1:] if each.kind != "span"):
        draft.fields.remove(field)
        chosen = "the text" if "targets" in targets[0].options else repr(targets[0].columns[0].key)
        reason = f"a transformers model learns one thing, and {chosen} was chosen"
        # Beside a text that is learned, a label may say which texts are bad ones.
        judges = "targets" in targets[0].options and field.columns[0].word == "label"
        draft.leave_out(field.columns[0], reason, doubt=unsure or judges)


def _least_like_the_target(field: FieldDraft) -> tuple[bool, int, bool]:
    word = field.columns[0].word
    place = _MAIN_LABELS.index(word) if word in _MAIN_LABELS else len(_MAIN_LABELS)
    return field.found in ("label", "several labels"), place, not names.LABEL(word)


def _rename(draft: RecipeDraft, field: FieldDraft, name: str) -> None:
    for other in draft.fields:
        if other.options.get("follows") == field.name:
            other.options["follows"] = name
        if isinstance(ctc := other.options.get("ctc"), dict) and ctc["input"] == field.name:
            ctc["input"] = name
    field.name = name
