"""The columns that no job took, one by one: inputs, what follows them, and labels."""

from __future__ import annotations

from varlen.features.chat.messages import ROLES
from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import FieldDraft, Options, RecipeDraft
from varlen.inspection.suggest.jobs.reading import add_text, paired
from varlen.inspection.suggest.survey import MOST_NAMES, ColumnSurvey, mostly
from varlen.inspection.suggest.values import Form
from varlen.io.tables.cells import number, structure

_LISTS: tuple[Form, ...] = ("strings", "ints", "floats", "frames")


def assign_singly(draft: RecipeDraft) -> None:
    _lists(draft)
    if not draft.complete:
        _texts(draft)
    _labels(draft)
    _learn_the_text_itself(draft)
    _doubt_loose_turns(draft)


def _labels(draft: RecipeDraft) -> None:
    """The columns that are named like labels. If there is nothing else to learn, any that could be one."""
    candidates = [each for each in draft.find_all(names.ANY, "int", "float", "string") if not each.is_about]
    options = {each: found for each in candidates if (found := _label_options(draft, each)) is not None}
    chosen = [each for each in options if names.LABEL(each.word) and not (draft.complete and names.TOPIC(each.word))]
    if _is_crawled(draft) and all(names.SCORE(each.word) for each in chosen):
        return
    if any(field.found == "right choice" for field in draft.fields):
        return
    if not chosen and not draft.complete and not any(field.is_target for field in draft.fields):
        chosen = [each for each in options if not each.parent and not _is_constant(draft, each)]
    for column in chosen:
        field = draft.add(column, "label", "label", **options[column])
        field.notes += ["Assumed: this is what the model predicts."] * (not names.LABEL(column.word))


def _is_crawled(draft: RecipeDraft) -> bool:
    """Whether the rows are pages of a web corpus. Its scores say why a page was kept, and are no labels."""
    words = {column.word for column in draft.columns}
    return "url" in words and not words.isdisjoint({"dump", "token_count", "language_score"})


def _lists(draft: RecipeDraft) -> None:
    """The likeliest leaders come first, so that the others can follow them."""

    def rank(column: ColumnSurvey) -> tuple[bool, bool, bool, int]:
        follows = names.LABEL(column.word) or names.SEGMENTATION(column.word)
        return bool(follows), not names.WORDS(column.word), column.form == "ints", -len(column.names)

    for column in sorted(draft.find_all(names.ANY, *_LISTS), key=rank):
        leaders = [each for each in draft.fields if not each.is_target or "targets" in each.options]
        leader = next((each for each in leaders if "follows" not in each.options and _may_follow(column, each)), None)
        if leader and column.form == "ints" and names.DERIVED(column.word) and column.names <= {0, 1}:
            padded = 0 in column.names
            reason = "the ids are padded already. Remove their padding" if padded else "a batch makes its own mask"
            draft.leave_out(column, reason, doubt=padded)
        elif column.is_about or (column.parent and draft.complete):
            continue
        elif leader:
            _follower(draft, column, leader)
        elif (options := _list_label_options(draft, column)) is not None:
            draft.add(column, "several labels" if "multi" in options else "label", "label", **options)
        elif any(each.found == "texts" and column.has_lengths_of(each.columns[0]) for each in draft.fields):
            draft.leave_out(column, "it has a value for each text of a list, and its use is not known", doubt=True)
        elif column.form == "strings" and names.LABEL(column.word) and not column.is_prose and draft.texts():
            has_label = draft.find(names.LABEL, "int", "float", "string")
            draft.leave_out(column, "it lists labels with repeats, which are no set of classes", doubt=not has_label)
        elif column.form == "strings" and names.ANSWER(column.word) and draft.texts():
            reason = f"it lists several answers. To learn the first, read {column.key}.0 as the last of a text's parts"
            draft.leave_out(column, reason, doubt=True)
        elif not draft.complete and (column.varies or not column.parent):
            _leader(draft, column)


def _may_follow(column: ColumnSurvey, leader: FieldDraft) -> bool:
    first = leader.columns[0]
    plain = leader.options.get("key") == first.key and first.form in (*_LISTS, "image")
    return plain and column.has_lengths_of(first)


def _leader(draft: RecipeDraft, column: ColumnSurvey) -> None:
    if column.form == "strings" and column.is_prose:
        add_text(draft, column, "texts")
    elif column.form == "strings":
        draft.add(column, "words", "text", draft.model.unit, **draft.tokenizer_for(column))
    elif column.form == "ints" and not column.media.found:
        field = draft.add(column, "token ids", "text", "ids", **draft.tokenizer_for(column))
        field.notes += ["Padding is 0. Set pad.value to your tokenizer's pad id."] * (not draft.model.named)
    else:
        draft.add(column, "numbers", "array")


def _follower(draft: RecipeDraft, column: ColumnSurvey, leader: FieldDraft) -> None:
    if names.TOKEN_TYPES(column.word):
        draft.add(column, "per-step values", "array", follows=leader.name, dtype="int64")
    elif column.form in ("floats", "frames"):
        draft.add(column, "per-step values", "array", follows=leader.name)
    elif column.form == "ints" or (len(column.names) <= MOST_NAMES and not names.NOT_TAGS(column.word)):
        classes = {} if column.form == "ints" else {"classes": sorted(map(str, column.names))}
        draft.add(column, "per-step tags", "sequence_label", follows=leader.name, **classes)
        leader.overflow = "keep" if leader.kind == "text" and leader.overflow == "crop" else leader.overflow
    else:
        draft.leave_out(column, "it has a value for each word, but they are not a small set of tags")


def _list_label_options(draft: RecipeDraft, column: ColumnSurvey) -> Options | None:
    """The options of a list as a label: a vector of one size, or the classes that a sample has."""
    others = [each for each in draft.free if each is not column and each.form in ("string", *_LISTS)]
    if not draft.fields and all(each.is_about for each in others):
        return None
    if column.varies and any(each.form in _LISTS and each.has_lengths_of(column) for each in others):
        return None  # it is the words, or their tags
    named = names.LABEL(column.word)
    is_set = mostly(list(map(_is_set, column.examples.values())))
    if column.form == "strings" and is_set and len(column.names) <= MOST_NAMES and not names.WORDS(column.word):
        few = len(column.names) <= column.lengths.sum() / 3 and max(map(len, map(str, column.names))) < 50
        return {"classes": sorted(map(str, column.names)), "multi": True} if named or few else None
    if not named or column.form not in ("ints", "floats"):
        return None
    if not column.varies:
        return {"dtype": "float32"} if column.form == "floats" or draft.model.named else {}
    ids = [name for name in column.names if isinstance(name, int)]
    if column.form == "ints" and is_set and ids and min(ids) >= 0 and max(ids) < MOST_NAMES:
        return {"classes": list(map(str, range(max(ids) + 1))), "multi": True}
    return None


def _is_set(value: object) -> bool:
    return isinstance(value, list | tuple) and len(set(map(str, value))) == len(value)


def _texts(draft: RecipeDraft) -> None:
    """One text; or with a label, two that a model reads together."""
    texts = draft.texts()
    if not texts and not draft.fields:  # a few sentences that come again and again
        repeated = [each for each in draft.find_all(names.ANY, "string") if each.is_prose and not each.is_about]
        texts = [each for each in repeated if not names.LABEL(each.word)][:1]
    if draft.fields or any(each.is_prose for each in texts):
        texts = [each for each in texts if each.is_prose or (names.TEXT(each.word) and not _few(draft, each))]
    labelled = any(each.is_target for each in draft.fields) or any(
        not each.is_about and each not in texts and _label_options(draft, each) is not None
        for each in draft.find_all(names.ANY, "int", "float", "string")
        if names.LABEL(each.word) or names.ANSWER(each.word) or (each.form != "float" and 1 < len(each.names) <= 5)
    )
    by_size = sorted(texts, key=lambda each: -each.characters)
    if len(texts) > 1 and not labelled and not draft.fields:
        asked = names.PROMPT(by_size[1].word)
        if names.TEXT(by_size[0].word) and by_size[0].characters > 4 * by_size[1].characters and not asked:
            texts = by_size[:1]  # a document, with its title or the like
        else:
            keys = " and ".join(repr(each.key) for each in texts[:3])
            draft.doubts.append(
                f"{keys} are texts, and neither their names nor a label tell what a model should learn from them. "
                "Rename them to source and target, prompt and completion, or query and positive"
            )
    if len(texts) > 1 and labelled and draft.model.named:
        first, second = (each for each in texts if each in by_size[:2])
        options = {"kind": "text", **draft.tokenizer_for(first), **paired(draft, first, second.key)}
        draft.join("pair", "two texts", [first, second], draft.model.unit, **options).overflow = "head"
        for other in (each for each in by_size[2:] if not (each.repeats(first) or each.repeats(second))):
            draft.leave_out(other, "a pair has room for two texts. To read them all, list them as parts", doubt=True)
        return
    for column in texts:
        add_text(draft, column, "text")
        if mostly(list(map(_is_json, column.examples.values()))):
            draft.doubts.append(f"{column.key!r} holds JSON as a string, and is read as plain text. Store it parsed")


def _few(draft: RecipeDraft, column: ColumnSurvey) -> bool:
    """Whether a few single words stand beside a real text, as the name of a source does."""
    beside = any(each.is_prose for each in draft.texts())
    return beside and len(column.names) <= column.forms.total() / 2


def _is_json(value: object) -> bool:
    return isinstance(value, str) and value.startswith(('[{"', '{"')) and structure(value) is not None


def _is_constant(draft: RecipeDraft, column: ColumnSurvey) -> bool:
    return column.form == "string" and len(column.names) == 1 and draft.is_category(column)


def _label_options(draft: RecipeDraft, column: ColumnSurvey) -> Options | None:
    """The options of a column of numbers or strings as a label, if it is one."""
    if column.form == "float":
        return {"dtype": "float32"}
    if column.form == "int":
        values = sorted(name for name in column.names if isinstance(name, int)) or [0]
        counts_from_one = values[0] == 1 and 1 < values[-1] <= 20 and (draft.model.named or names.RATING(column.word))
        classes = list(map(str, range(1, values[-1] + 1))) if counts_from_one else ["-1", "1"] * (values == [-1, 1])
        return {"classes": classes, "class_numbers": "names"} if classes else {}
    if not draft.is_category(column):
        return None
    numbers = [number(str(name)) for name in column.names]
    if draft.tabular and sum(type(each) is float for each in numbers) > len(numbers) / 2:
        return {"dtype": "float32"}  # numbers with a slip among them, not classes
    options: Options = {"classes": sorted(map(str, column.names))}
    numbered = (draft.tabular or column.forms["int"]) and any(type(each) is int for each in numbers)
    return options | ({"class_numbers": "names"} if numbered else {})


def _learn_the_text_itself(draft: RecipeDraft) -> None:
    """A lone text with nothing to predict is for a language model."""
    if draft.complete or len(draft.fields) != 1 or draft.fields[0].found not in ("text", "token ids"):
        return
    field = draft.fields[0]
    column = field.columns[0]
    if column.key is None and column.form == "string" and draft.rows <= 100 and column.longest <= 60:
        draft.doubts.append("the rows are a few short strings, like the names of classes. Give the file of samples")
    if draft.model.family == "seq2seq" or "optional" in field.options:
        return
    if draft.model.family == "causal" and field.found == "text":
        field.options["eos"] = "if_complete"
    field.options["targets"] = {"objective": "masked" if draft.model.family == "encoder" else "causal"}
    field.overflow = "keep"
    field.notes.append("Assumed: with no label in the data, the text itself is learned. If not, remove targets.")


def _doubt_loose_turns(draft: RecipeDraft) -> None:
    """A conversation that is not stored as a list of messages would be read as texts that have nothing in common."""
    remedy = "If they are conversations, store each as a list of messages with a role and a content"
    for column in draft.columns:
        if column.word == "role" and not column.parent and not column.names.isdisjoint(ROLES):
            draft.doubts.append(f"each row seems to be one message, with its {column.key!r}. {remedy}")
    if not draft.complete and not any(field.is_target for field in draft.fields):
        for field in (each for each in draft.fields if each.found == "texts" and not draft.doubts):
            draft.doubts.append(f"{field.columns[0].key!r} holds lists of texts, and nothing to learn. {remedy}")
