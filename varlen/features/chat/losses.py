"""Noticing what a template leaves out of a chat, or changes."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence

from varlen.errors import SampleError, brief
from varlen.features.chat.forms import MessageWriter
from varlen.features.chat.markers import ChatText, Located
from varlen.features.chat.messages import ASSISTANT, Message
from varlen.features.chat.template import TAG

_TAGS = re.compile(TAG)


class LossCheck:
    """Raises for a lost message, call or schema.

    Templates drop the reasoning of earlier turns by design, so that passes. Two other losses leave a chat that is
    still right for its model, and warn once: the last answer's reasoning, and the schemas under a template that
    writes calls but expects the tools to be described in the system prompt.
    """

    def __init__(self, where: str) -> None:
        self._where = where
        self._warned: set[str] = set()

    def check(
        self,
        text: str,
        messages: Sequence[Message],
        sources: list[ChatText],
        located: list[Located],
        writer: MessageWriter,
    ) -> None:
        """Check the rendering `text`, and set the start of each of the assistant's texts in `located`."""
        last = len(messages) - 1 if messages[-1].is_answer else None
        written = {id(each.source) for each in located}
        for source in sources:
            if id(source) not in written and source.text.strip():
                self._lost(source, source.message == last, writer)
        floor = 0
        for each in located:
            if each.source.role == ASSISTANT and not _find_start(each, text, floor) and each.source.message == last:
                self._lost_reasoning()
            floor = each.end

    def _lost(self, source: ChatText, is_last: bool, writer: MessageWriter) -> None:
        if source.kind == "reasoning":
            if is_last:
                self._lost_reasoning()
        elif source.kind != "schema":
            what = f"call of {source.text!r}" if source.kind == "call" else f"text {brief(source.text)}"
            raise SampleError(
                f"the chat template drops the {what} of message {source.message} ({source.role}). Remove it or move "
                "it to another message, or use a model whose template takes it"
            )
        elif writer.writes_calls:
            self._warn(
                "the chat template writes tool calls but leaves out the tools' schemas. Describe the tools in the "
                "system message, and set chat.tools: false"
            )
        else:
            raise SampleError(
                f"it has the tool {source.text!r}, and the chat template does not write tools. Use a model whose "
                "template has tools, or set chat.tools: false to train without them"
            )

    def _lost_reasoning(self) -> None:
        self._warn(
            "the chat template leaves out the reasoning of the last answer, so that reasoning is not learned. "
            "To learn it, use a template that writes it, or the chat.options with which this one does"
        )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self._where}: {text}", stacklevel=2)


def _find_start(located: Located, text: str, floor: int) -> bool:
    """Move `located.start` back to the text's first word. False if reasoning inside the text was left out."""
    own = located.source.text.strip()
    if text.endswith(own, floor, located.end):
        located.start = located.end - len(own)
        if not own.startswith(("<", "[")):
            return True
        located.start = located.end  # a leading <think> may be the end of the generation prompt
    # Templates take a text apart at tags, and change white space. Each line between tags must still be there.
    sections = _TAGS.split(own)
    for number, section in reversed(list(enumerate(sections))):
        for line in filter(None, map(str.strip, reversed(section.splitlines()))):
            found = max(text.rfind(spelling, floor, located.start) for spelling in _spellings(line))
            if found >= 0:
                located.start = found
            elif number < len(sections) - 1:
                return False
            else:
                raise SampleError(
                    f"the chat template changes the text {brief(line)} of message {located.source.message} "
                    "(assistant). Mend the message, or use another template"
                )
    return True


def _spellings(line: str) -> set[str]:
    """A line as it is, and as JSON writes it."""
    return {line, *(json.dumps(line, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))}
