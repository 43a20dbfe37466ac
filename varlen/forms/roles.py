"""The roles that a column can fill. The table of forms says which column fills which."""

from __future__ import annotations

from varlen.forms import audio_rules as audio
from varlen.forms import text_rules as text
from varlen.forms.cells import Role

_TEXT = "string ints chat message"
_NUMBER = "int float"

CHAT = Role("messages", "chat message", reader=text.is_chat)
PROMPT = Role("prompt", _TEXT)
ANSWER = Role("answer", _TEXT)
OPENING = Role("prompt", _TEXT, text.missing_prompt)  # beside texts that may or may not begin with it
REPLY = Role("answer", "string chat message", text.missing_answer)
CONTEXT = Role("context", "string ints", text.missing_prompt, many=True)
SYSTEM = Role("system prompt", "string", text.missing_system, setting="chat.system")
HISTORY = Role("earlier turns", "pairs chat", text.unseen)
TOOLS = Role("tools", "string strings records", text.unseen, "unread_chat_column", "chat.tools")
PICTURES = Role("pictures", "picture images stack", text.unseen, "unread_chat_column", "chat.images", many=True)
MEDIA = Role("sound or video", "", text.missing_media, "unread_chat_column", many=True)
OBJECTS = Role("objects to ground", "", text.missing_objects)
FEEDBACK = Role("feedback", "int", text.unwanted_answer, by_meta=True)
CHOSEN = Role("chosen answer", _TEXT)
REJECTED = Role("rejected answer", _TEXT, text.unused_rejected, by_meta=True)
OTHER_ANSWER = Role("rejected answer", "string chat message", text.missing_rejected, by_meta=True)

IDS = Role("token ids", "ints", reader=text.is_plain_text)
READY_LABELS = Role("labels", "ints", text.unused_supervision, "unread_targets", "targets.given", text.has_ignored_ids)
LOSS_MASK = Role("loss mask", "ints", text.unused_supervision, "unread_targets", "targets.learn")
ATTENTION_MASK = Role("attention mask", "ints", text.padded_ids, "mask_mismatch", screen=text.has_padding)

QUERY = Role("query", "string")
POSITIVE = Role("positive passage", "string strings records", many=True)
NEGATIVE = Role("negative passages", "string strings records", text.missing_negatives, many=True)
INSTRUCTION = Role("instruction", "string", text.unseen)
RELEVANCE = Role("relevance", "int", text.unrelated_passage, by_meta=True)
QUESTION = Role("question", "string")
BACKGROUND = Role("context", "string", text.missing_prompt, many=True)  # it goes before a question
CONTINUATION = Role("end of the question", "string", text.missing_prompt)
CHOICES = Role("choices", "string strings", text.missing_choice, many=True)
RIGHT_CHOICE = Role("right choice", "int string")
ANSWER_SPAN = Role("answer spans", "answers")
ENTITIES = Role("labelled spans", "spans")
TEXT = Role("text", "prose")
URL = Role("address", "string")
CRAWL = Role("facts of the crawl", "string int float", many=True)
SECOND_TEXT = Role("second text", "prose", text.missing_second_text)
LABEL = Role("label", f"{_NUMBER} string")
SOURCE = Role("source text", "prose ints strings")
TARGET = Role("target text", "prose ints strings")
LANGUAGES = Role("translations", "prose", many=True)
PICTURE = Role("picture", "picture")
CAPTION = Role("caption", "prose")

CLIP = Role("audio", "audio", reader=audio.is_clip)
RECORDING = Role("audio", "audio")  # the same, in a form that is known by this column's name
TRANSCRIPT = Role("transcript", "string strings ints")
OFFSET = Role("offset", _NUMBER, audio.unused_offset, "ignored_offset", "offset")
DURATION = Role("duration", _NUMBER, audio.unused_duration, "ignored_offset", "duration")
LAST_SAMPLE = Role("last sample", "int", audio.unused_sample_range, "ignored_offset")
CHANNEL = Role("channel", "int", audio.unused_channel, setting="channel.key", always=True)
LANGUAGE = Role("language", "string", audio.other_whisper_option, setting="tokenizer.options.language.key")
TASK = Role("task", "string", audio.other_whisper_option, setting="tokenizer.options.task.key")
SUPERVISIONS = Role("supervisions", "", audio.unused_supervisions, "unread_items", always=True)
EFFECTS = Role("transforms", "", audio.unused_transforms)
