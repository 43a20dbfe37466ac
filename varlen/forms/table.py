"""The table of known forms of data. `suggest` writes recipes from it; `check` and the loader hold recipes to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from varlen.forms import roles as r
from varlen.forms.audio_rules import DURATIONS
from varlen.forms.cells import Role
from varlen.io.tables.rows import fold


@dataclass(frozen=True)
class Form:
    """A form of data. A key of `needs` or `may_have` lists the names of one role's column, as shell patterns.

    Attributes:
        recipe: the shipped recipe for its job, into which `suggest` puts the data's columns.
        needs: the columns by which it is recognised.
        may_have: its optional columns.
        harmless: its columns that change nothing about a sample. No column that it does not list is ever refused.
    """

    name: str
    recipe: str
    needs: Mapping[str, Role]
    may_have: Mapping[str, Role] = field(default_factory=dict)
    harmless: str = ""

    @property
    def columns(self) -> list[tuple[str, Role]]:
        return [*self.needs.items(), *self.may_have.items()]


def is_named(column: object, names: str) -> bool:
    """Whether a column has one of these names, in any case."""
    return any(fnmatchcase(fold(str(column)), name) for name in names.split())


# What TRL, LLaMA-Factory and ms-swift allow beside any prompt or chat.
_BESIDE_A_PROMPT = {
    "system system_prompt": r.SYSTEM,
    "history": r.HISTORY,
    "tools functions": r.TOOLS,
    "images image": r.PICTURES,
    "audios videos audio video rejected_images": r.MEDIA,
    "objects": r.OBJECTS,
}
_BESIDE_AN_ANSWER = {
    **_BESIDE_A_PROMPT,
    "label kto_tag labels": r.FEEDBACK,
    "rejected_response rejected_messages": r.OTHER_ANSWER,
}
_BESIDE_A_CLIP = {
    "offset offset_s offset_sec* start starttime start_time start_s start_sec* begin begin_time onset "
    "segment_offset segment_start": r.OFFSET,
    DURATIONS: r.DURATION,
    "channel channel_selector": r.CHANNEL,
    "language lang locale source_lang": r.LANGUAGE,
    "task taskname": r.TASK,
}
_TRANSCRIPTS = "normalized normalized_text text sentence transcript transcription wrd words tokens phonemes"
_NEGATIVES = "negative negatives neg negative_[0-9]* hard_negative hard_negatives negative_passages *negative_ctxs"
_LANGUAGE_CODES = (
    "ar bg bn ca cs da de el en es et fa fi fr gu he hi hr hu is it ja kk ko lt lv ms nl no pl pt ro ru sk sl sr sv sw "
    "ta te th tr uk ur vi zh english german french spanish chinese russian japanese italian portuguese hindi arabic "
    "korean translation.* *???_latn *???_cyrl *???_arab *???_han[st] *???_deva"
)

# The most particular come first: a question with its choices is a prompt too, and a transcript is a text.
FORMS = (
    Form(
        "Lhotse cuts",
        "speech_ctc",
        {"recording.sources.0.source": r.RECORDING},
        {
            **_BESIDE_A_CLIP,
            "supervisions.0.text text": r.TRANSCRIPT,
            "supervisions.0.language": r.LANGUAGE,
            "supervisions": r.SUPERVISIONS,
            "recording.transforms": r.EFFECTS,
        },
        "id type features custom recording_id speaker gender alignment",
    ),
    Form(
        "a NeMo manifest",
        "speech_ctc",
        {"audio_filepath": r.RECORDING},
        {**_BESIDE_A_CLIP, "text answer": r.TRANSCRIPT},
        "pnc target_lang speaker orig_sr pred_text",
    ),
    Form(
        "a SpeechBrain manifest",
        "speech_ctc",
        {"wav wav.file": r.RECORDING, "stop wav.stop": r.LAST_SAMPLE},
        {_TRANSCRIPTS: r.TRANSCRIPT, "channel": r.CHANNEL},
        "id duration length spk_id start wav.start",
    ),
    Form(
        "audio clips (Common Voice, LJSpeech, datasets)",
        "speech_ctc",
        {"*": r.CLIP},
        {**_BESIDE_A_CLIP, _TRANSCRIPTS: r.TRANSCRIPT},
        "client_id *_votes age gender accent* variant segment sentence_domain",
    ),
    Form(
        "preference pairs (TRL, LLaMA-Factory, OpenAI)",
        "preferences",
        {
            "chosen preferred_output preferred accepted winner response_j": r.CHOSEN,
            "rejected non_preferred_output dispreferred loser response_k": r.REJECTED,
        },
        {"prompt conversations input.messages instruction question query": r.OPENING, "input": r.CONTEXT}
        | _BESIDE_A_PROMPT,
        "margin score_* *_score *_rating *_model",
    ),
    Form(
        "questions on a passage (SQuAD)",
        "question_answering",
        {"question": r.QUESTION, "context passage paragraph": r.CONTEXT, "answers answer": r.ANSWER_SPAN},
        harmless="title is_impossible plausible_answers",
    ),
    Form("labelled spans", "labelled_spans", {"text sentence content document": r.TEXT, "*": r.ENTITIES}),
    Form(
        "multiple choice (SWAG, HellaSwag, ARC, MMLU, RACE, PIQA)",
        "multiple_choice",
        {
            "choices choices.text options endings candidates ending[0-9] sol[0-9] option[0-9a-e] option_[0-9a-e] "
            "alternatives choice[0-9] choice_[0-9a-e] answer[0-9a-e] op[a-e] [a-e]": r.CHOICES,
            "question startphrase ctx goal sent1 ctx_a sentence premise prompt query": r.QUESTION,
            "label answer answerkey answer_key answer_idx answer_index correct gold cop target": r.RIGHT_CHOICE,
        },
        {"context passage article story paragraph premise": r.BACKGROUND, "sent2 ctx_b": r.CONTINUATION},
        "activity_label subject gold_source video_id fold_ind ind source_id split_type choices.label",
    ),
    Form(
        "queries with passages (sentence-transformers, FlagEmbedding)",
        "retrieval",
        {"query anchor question": r.QUERY, "positive positives pos positive_passages positive_ctxs": r.POSITIVE},
        {_NEGATIVES: r.NEGATIVE, "prompt instruction": r.INSTRUCTION, "label": r.RELEVANCE},
        "pos_scores neg_scores type",
    ),
    Form(
        "questions with mined negatives (sentence-transformers)",
        "retrieval",
        {"query anchor question": r.QUERY, "answer passage document doc": r.POSITIVE, _NEGATIVES: r.NEGATIVE},
    ),
    Form(
        "chats (OpenAI, ShareGPT, TRL, ms-swift)",
        "chat",
        {"messages conversations conversation prompt *": r.CHAT},
        {"prompt": r.OPENING, "completion response answer output chosen": r.REPLY, **_BESIDE_AN_ANSWER},
        "parallel_tool_calls channel prompt_id",
    ),
    Form(
        "Alpaca (LLaMA-Factory, ms-swift, Dolly)",
        "alpaca",
        {"instruction": r.PROMPT, "output response answer completion": r.ANSWER},
        {"input context": r.CONTEXT, **_BESIDE_AN_ANSWER},
        "text category",
    ),
    Form(
        "prompts with completions (TRL, ms-swift)",
        "instruct",
        {
            "prompt query question problem input human user q": r.PROMPT,
            "completion response answer output solution reply assistant a chosen completions": r.ANSWER,
        },
        _BESIDE_AN_ANSWER,
    ),
    Form(
        "token ids (transformers, TRL)",
        "token_ids",
        {"input_ids ids tokens": r.IDS},
        {
            "labels": r.READY_LABELS,
            "completion_mask assistant_masks loss_mask target_mask label_mask train_mask": r.LOSS_MASK,
            "attention_mask": r.ATTENTION_MASK,
        },
        "length special_tokens_mask",
    ),
    Form(
        "pairs of texts (GLUE, sentence-transformers)",
        "text_pairs",
        {
            "sentence1 premise question1 text1 text_a question query": r.TEXT,
            "sentence2 hypothesis question2 text2 text_b sentence passage document": r.SECOND_TEXT,
            "label score gold_label is_duplicate similarity_score answer": r.LABEL,
        },
        harmless="idx index genre year filename source? old_index pairid promptid label[1-5] annotator_labels *_parse",
    ),
    Form("queries with documents", "retrieval", {"query anchor": r.QUERY, "passage document doc": r.POSITIVE}),
    Form("labelled texts", "long_reviews", {"text sentence": r.TEXT, "label": r.LABEL}, {}, "label_text label_name"),
    Form("pictures with captions", "diffusion_buckets", {"*": r.PICTURE, "text caption prompt": r.CAPTION}),
    Form(
        "a web corpus (FineWeb, C4)",
        "pretraining",
        {"text": r.TEXT, "url": r.URL, "dump token_count language_score timestamp": r.CRAWL},
        harmless="*score",
    ),
    Form("parallel texts", "translation", {_LANGUAGE_CODES: r.LANGUAGES}),
    Form(
        "sources with targets",
        "translation",
        {
            "source src input article document dialogue text": r.SOURCE,
            "target tgt trg translation summary highlights abstract reference": r.TARGET,
        },
    ),
)
