"""What a column's name suggests. Each test takes the name in lower case, with `_` between its words."""

from __future__ import annotations

import re
from collections.abc import Callable

from varlen.io.tables.rows import fold

NameTest = Callable[[str], object]


def word_of(key: object) -> str:
    """A key as the tests take it: `answerKey` is `answer_key`."""
    return fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)) if isinstance(key, str) else ""


def _with_word(pattern: str) -> NameTest:
    return re.compile(rf"(?:^|_)(?:{pattern})s?[0-9]*(?:$|_)").search


def ANY(name: str) -> bool:
    return True


SYSTEM = _with_word("system")
PROMPT = _with_word("prompt|instruction|question|query|queries|problem|human|user|q")
CONTEXT = _with_word("input|context|ctx|passage|paragraph|article|story")
ANSWER = _with_word("completion|response|answer|output|solution|reply|assistant|a")
CHOSEN = _with_word("chosen|(?<!non_)preferred|accepted|winner|win|better|good|response_j")
REJECTED = _with_word("rejected|dispreferred|non_preferred|loser|lose|worse|bad|response_k")
QUERY = _with_word("query|anchor")
CANDIDATE = _with_word("positive|negative|pos|neg|passage|document|doc|candidate")
RETRIEVED = _with_word("positive|negative|neg")
CHOICES = _with_word("choice|option|ending|candidate|alternative|sol(?=[0-9])")
TOOLS = _with_word("tool|function")
SOURCE = _with_word("source|src|input|article|document|dialogue|text")
TARGET = _with_word("target|tgt|trg|translation|summary|highlight|abstract|reference")
TEXT = _with_word("text|sentence|transcript|transcription|caption|report|review|content|body|source|title|message")
WORDS = _with_word("token|word|form|input_id")
NOT_TAGS = _with_word("lemma|head|dep|misc|id")  # what a treebank has for each word beside its tags
TRANSCRIPT = _with_word("text|sentence|transcript|transcription|token|word|wrd|phoneme|label|target|char")
NORMALIZED = _with_word("normali[sz]ed|norm|clean")
DESCRIPTION = _with_word("report|caption|description|summary|note|question|prompt|instruction|translation")
LABEL = _with_word(
    "label|class|classe|category|categorie|target|y|diagnosis|sentiment|rating|star|(?<!language_)score|tag|ner|u?pos"
    "|topic|genre|intent|emotion"
)
TOPIC = _with_word("category|categorie|topic|genre|tag|score|rating")  # beside another target, no target
SCORE = _with_word("score")
RATING = _with_word("rating|star")
SEGMENTATION = _with_word("mask|seg|segmentation|label|labelmap|annotation|gt|truth|roi|target")
SOUND = _with_word("audio|wav|waveform|speech|mfcc|mel|fbank|spectrogram")
OFFSET = re.compile(r"(.*_)?(offset|start|begin|onset)(_(time|s|sec|seconds))?").fullmatch
DURATION = re.compile(r"(.*_)?(duration|dur)(_(s|sec|seconds))?").fullmatch
END = re.compile(r"(.*_)?(end|stop)(_(time|s|sec|seconds))?").fullmatch
LOSS_MASK = _with_word("mask|loss|learn|learned|train|trainable")
TOKEN_TYPES = _with_word("token_type_id|segment_id|position_id")
# ISO 639-1 codes of widely translated languages, also with a region, and NLLB's codes.
LANGUAGE = re.compile(
    r"(?:(?:text|sentence)_)?(?:(?:ar|bg|bn|ca|cs|da|de|el|en|es|et|fa|fi|fr|gu|he|hi|hr|hu|is|it|ja|kk|ko|lt|lv|ms|nl"
    r"|no|pl|pt|ro|ru|sk|sl|sr|sv|sw|ta|te|th|tr|uk|ur|vi|zh)(?:_[a-z]{2})?|[a-z]{3}_(?:latn|cyrl|arab|han[st]|deva)"
    r"|english|german|french|spanish|chinese|russian|japanese|italian|portuguese|hindi|arabic|korean)"
).fullmatch
# What a batch makes for itself.
DERIVED = re.compile(r"(.*_)?attention_mask|.*_(mask|lengths)|lengths?").fullmatch
# What may follow a label's own word, as in class_name.
LABEL_SUFFIX = re.compile(r"_(id|idx|index|key|name|number)$")
# Facts about a sample, from which no model is meant to learn.
ABOUT = re.compile(
    r"(.*_)?(id|uid|uuid|key|idx|index|name|file|filename|path|url|date|time|timestamp|speaker|author|split|rate|sr"
    r"|duration|length|len|size|samples|frames|slices|axis|shape|spacing|dtype|format|language|language_score|lang|locale|number"
    r"|meta|metadata|info|votes|channel|offset|count|licen[cs]e|version|fold)|(unnamed|num_|n_).*"
).fullmatch
