"""The jobs that `suggest` recognises. Each takes the columns that it knows from a draft, or does nothing."""

from varlen.inspection.suggest.drafts import RecipeDraft
from varlen.inspection.suggest.jobs import chats, columns, leftovers, reading, recordings, texts

# The most particular come first: a question and a context are a prompt too, and a transcript is a text.
_TEXT_JOBS = (
    chats.preferences,
    chats.conversation,
    reading.question_answering,
    reading.labelled_spans,
    reading.multiple_choice,
    reading.retrieval,
    texts.learned_ids,
    texts.prompt_and_answer,
    texts.translation,
)


def assign_columns(draft: RecipeDraft) -> None:
    """Give every column to a field, or leave it out with a reason."""
    recordings.speech(draft)
    for job in _TEXT_JOBS:
        if not draft.complete:
            job(draft)
    recordings.scans(draft)
    columns.assign_singly(draft)
    leftovers.account_for_the_rest(draft)
