"""Texts from which a model learns to write: prompts with answers, translations, and ids with their loss mask."""

from __future__ import annotations

import re

from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import TEXT_FORMS, Options, RecipeDraft
from varlen.inspection.suggest.survey import ColumnSurvey, mostly
from varlen.inspection.suggest.values import Form


def prompt_columns(draft: RecipeDraft, form: Form) -> list[ColumnSurvey]:
    """A system prompt, an instruction and its input, in that order; nothing without one of the last two."""
    found = [draft.find(named, form) for named in (names.SYSTEM, _is_prompt, names.CONTEXT)]
    return list(dict.fromkeys(filter(None, found))) if any(found[1:]) else []


def _is_prompt(word: str) -> bool:
    return bool(names.PROMPT(word)) and not names.SYSTEM(word) and not names.DERIVED(word)


def prompt_parts(draft: RecipeDraft, prompts: list[ColumnSurvey], learned_after: bool = True) -> list[Options]:
    """The parts for a prompt's columns. One that some rows lack vanishes there, with its template."""
    parts = []
    for column in prompts:
        part: Options = {"key": column.key, **({"template": "{}\n"} if column.form == "string" else {})}
        if learned_after and draft.model.family == "causal":
            part["learn"] = False
        parts.append(part | ({"optional": True} if draft.absent(column) and len(prompts) > 1 else {}))
    return parts


def prompt_and_answer(draft: RecipeDraft) -> None:
    for form in TEXT_FORMS:
        answers = [each for each in draft.find_all(names.ANSWER, form) if not names.DERIVED(each.word)]
        answer = next((each for each in answers if not each.is_about), None)
        prompts = [each for each in prompt_columns(draft, form) if each is not answer]
        if answer and not prompts:
            prompts = [each for each in draft.texts(form) if each is not answer and not each.repeats(answer)][:1]
        if answer and prompts:
            _text_to_text(draft, prompts, answer, draft.model.family == "causal")
            return


def translation(draft: RecipeDraft) -> None:
    """A source and a target, known by their names, by language codes, or by a mapping called `translation`."""
    for form in (*TEXT_FORMS, "strings"):
        texts = draft.find_all(names.ANY, form) if form == "strings" else draft.texts(form)
        languages = [
            each
            for each in draft.find_all(names.ANY, form)
            if names.LANGUAGE(each.word) or (each.parent and (each.parent.word == "translation" or _is_code(each)))
        ]
        target = languages[1] if len(languages) > 1 else next((each for each in texts if _is_target(each)), None)
        sources = languages[:1] if len(languages) > 1 else [each for each in texts if each is not target]
        sources.sort(key=lambda each: (not names.SOURCE(each.word), -each.characters))
        if target and sources and (form == "string" or not target.has_lengths_of(sources[0])):
            causal = draft.model.named and draft.model.family == "causal" and form != "strings"
            _text_to_text(draft, sources[:1], target, causal, translates=True)
            if len(languages) > 1:
                draft.fields[-1].notes.append(
                    f"Assumed: {sources[0].word} to {target.word}. Swap the keys to reverse it."
                )
            for other in languages[2:]:
                draft.leave_out(other, "the recipe translates between the first two languages")
            return


def _is_code(column: ColumnSurvey) -> bool:
    """Whether a text inside a mapping has a name that may be any language's code."""
    return bool(re.fullmatch("[a-z]{2,3}", column.word)) and column.is_prose


def _is_target(column: ColumnSurvey) -> bool:
    """`labels` of ids are a decoder's target; a few small numbers under that name are classes."""
    ids = column.form == "ints" and column.word == "labels" and column.longest > 1 and len(column.names) > 100
    return bool(names.TARGET(column.word)) or ids


def _text_to_text(
    draft: RecipeDraft, prompts: list[ColumnSurvey], answer: ColumnSurvey, causal: bool, translates: bool = False
) -> None:
    """For a causal model one text whose end is learned; for an encoder-decoder a source and a target."""
    tokenizer, unit = draft.tokenizer_for(answer), draft.unit_of(answer)
    draft.complete = True
    if causal:
        asked = next((each for each in prompts if not names.SYSTEM(each.word)), prompts[0])
        name = f"{draft.name_of(asked)}_{draft.name_of(answer)}"
        options = {"kind": "text", **tokenizer, "parts": [*prompt_parts(draft, prompts), {"key": answer.key}]}
        options |= {"eos": True} if answer.form == "string" else {}
        field = draft.join(name, "prompt and completion", [*prompts, answer], unit, **options)
        field.options["targets"] = {"objective": "causal"}
        field.cut_prompt_first(prompts, answer)
        field.notes.append("Only the last part is learned. Put your model's format in the templates.")
        return
    if draft.model.family == "encoder":
        draft.doubts.append(
            f"{answer.key!r} is a text to write, and the tokenizer is an encoder's, which writes none. "
            "Name that of a causal model or an encoder-decoder"
        )
    if len(prompts) == 1:
        source = draft.add(prompts[0], "source text", "text", unit, **tokenizer)
    else:
        parts = prompt_parts(draft, prompts, learned_after=False)
        source = draft.join("source", "source text", prompts, unit, kind="text", **tokenizer, parts=parts)
    target = draft.add(answer, "target text", "sequence_label", unit, **tokenizer)
    source.overflow = target.overflow = "head"
    # A summary still fits an article that has lost its end, but half a sentence has no translation.
    if translates and prompts[0].lengths.mean() < 3.5 * answer.lengths.mean():
        for field in source, target:
            field.never_cut("source and target would no longer say the same")


def learned_ids(draft: RecipeDraft) -> None:
    """Token ids beside ready labels, or beside a 0 or 1 for each id that says whether it is learned."""
    lists = draft.find_all(names.ANY, "ints")
    candidates = [each for each in lists if not each.names <= {0, 1} and -100 not in each.names]
    for ids in sorted(candidates, key=lambda each: not names.WORDS(each.word))[:1]:
        others = [each for each in lists if each is not ids and each.has_lengths_of(ids)]
        given = next((each for each in others if _copies(each, ids)), None)
        mask = next((each for each in others if _is_loss_mask(each)), None)
        if source := given or mask:
            targets = {"objective": "causal", "given" if given else "learn": source.key}
            field = draft.add(ids, "token ids", "text", "ids", **draft.tokenizer_for(ids), targets=targets)
            field.columns.append(source)
            draft.complete = True
            field.notes.append(f"{source.key} says which ids are learned.")
            draft.take([source])


def _copies(labels: ColumnSurvey, ids: ColumnSurvey) -> bool:
    """Whether each label is its id, or -100."""
    pairs = [pair for pair in labels.beside(ids) if isinstance(pair[0], list) and isinstance(pair[1], list)]
    return mostly([all(label in (-100, each) for label, each in zip(*pair)) for pair in pairs])  # type: ignore[call-overload]


def _is_loss_mask(column: ColumnSurvey) -> bool:
    """Zeros and ones, which are not tags, token types or a mask of padding."""
    if column.names != {0, 1} or "attention" in column.word or names.TOKEN_TYPES(column.word):
        return False
    rows = [row for row in column.typical.values() if isinstance(row, list)]
    if mostly([row == sorted(row, reverse=True) for row in rows]):
        return False
    answer_last = mostly([row == sorted(row) for row in rows]) and not names.LABEL(column.word)
    return answer_last or bool(names.LOSS_MASK(column.word))
