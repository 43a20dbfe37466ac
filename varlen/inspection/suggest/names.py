"""What a column's name suggests. Each test takes the name in lower case, with `_` between its words."""

from __future__ import annotations

import re
from collections.abc import Callable


def _with_word(pattern: str) -> Callable[[str], object]:
    return re.compile(rf"(?:^|_)(?:{pattern})s?(?:$|_)").search


PROMPT = _with_word("prompt|instruction|question|query")
CONTEXT = _with_word("input|context")
ANSWER = _with_word("completion|response|answer|output")
TARGET = _with_word("target|tgt|translation|summary")
TEXT = _with_word("text|sentence|transcript|transcription|caption|report|review|content|body|source|title|message")
TRANSCRIPT = _with_word("text|sentence|transcript|transcription|token|word|phoneme|label|target|char")
LABEL = _with_word("label|class|classe|category|target|y|diagnosis|sentiment|rating|score|tag|ner|u?pos")
SEGMENTATION = _with_word("mask|seg|segmentation|label|annotation")
SOUND = _with_word("audio|wav|waveform|speech|mfcc|mel|fbank|spectrogram")
# What a batch makes for itself.
DERIVED = re.compile(r"attention_mask|.*_(mask|lengths)|lengths?").fullmatch
# Facts about a sample, from which no model is meant to learn.
ABOUT = re.compile(
    r"(.*_)?(id|uid|uuid|key|idx|index|name|file|filename|path|url|date|time|timestamp|speaker|author|split|rate|sr"
    r"|duration|length|len|size|samples|frames|slices|axis|shape|spacing|dtype|format|language|lang|number)|unnamed.*"
).fullmatch
