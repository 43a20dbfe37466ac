"""Where an assistant's turn starts and ends in a rendered chat.

A turn runs from where the generation prompt for it would end through the token at which generation would stop.
Both are read off small probe chats, once for each template, so a chat's cost does not grow with its turns.
Their renderings are compared by *atoms*, each of which is a control token, a word or one other character.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby

from varlen._util.memo import memoized
from varlen.errors import SampleError
from varlen.features.chat.markers import OWN_MASK, ChatText
from varlen.features.chat.messages import ASSISTANT, SYSTEM, TOOL, USER
from varlen.features.chat.template import ANSWER, FIRST, QUESTION, SECOND, TAG, ChatTemplate
from varlen.features.tokenizers.base import shared_start

_CLOSING_TAG = re.compile(r"\s*(</([^<>\s]+)>)")


class TurnFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str], eos: str | None) -> None:
        self.template, self._eos = template, eos
        added = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self._control = re.compile("|".join([*map(re.escape, added), TAG]))
        self._atom = re.compile(rf"{self._control.pattern}|[^\W_]+|.", re.DOTALL)
        self._has_generation_prompt = template.probe(QUESTION, generate=True) != template.probe(QUESTION)

    def find(self, text: str, located: list[ChatText], system: tuple[str, ...]) -> list[tuple[int, range]]:
        """Every turn's message and characters. A template may write one message as several turns.

        `system` is the chat's system prompt, which may switch reasoning on or off.
        """
        runs = [list(run) for _, run in groupby(located, lambda each: each.message)]
        turns = []
        floor, previous = 0, ""
        for run, following in zip(runs, [*(run[0] for run in runs[1:]), None]):
            end = run[-1].end
            if run[0].role == ASSISTANT:
                start = self._start(text, floor, run[0], self._prompt(previous == TOOL, system), previous == ASSISTANT)
                end = self._end(text, run[-1], following)
                turns.append((run[0].message, range(start, end)))
            floor, previous = end, run[0].role
        return turns

    def _start(self, text: str, floor: int, first: ChatText, prompt: str, after_answer: bool) -> int:
        """Where the generation prompt ends, or parts from the text, between `floor` and the turn's first word."""
        if not after_answer and text.startswith(prompt, floor, first.end):
            return _after_prompt(text, floor + len(prompt), first, is_whole=True)
        for fragment in self._fragments(prompt):
            found = text.find(fragment, floor, first.start)
            if found >= 0:
                return _after_prompt(text, found + len(fragment), first, prompt.endswith(fragment))
        if after_answer:  # the template joins two answers with no header between them
            return first.start - len(text[floor : first.start].lstrip())
        own = first.text.strip()
        return first.end - len(own) if text.endswith(own, floor, first.end) else first.start

    @memoized
    def _prompt(self, after_tool: bool, system: tuple[str, ...]) -> str:
        """What the template writes from the end of a question or a tool's result through the generation prompt."""
        chat = [{"role": SYSTEM, "content": text} for text in system]
        chat += [QUESTION, self.template.calling] if after_tool else []
        chat.append({"role": TOOL if after_tool else USER, "content": FIRST})
        if self._has_generation_prompt:
            _, found, prompt = self.template.probe(*chat, generate=True).rpartition(FIRST)
        else:  # all that comes before an answer's text stands in for the prompt. A last space belongs to the first word
            _, found, rest = self.template.probe(*chat, ANSWER).rpartition(FIRST)
            prompt = rest.partition(ANSWER["content"])[0].rstrip(" ")
        return prompt if found else self._prompt(False, system) if after_tool else ""

    @memoized
    def _fragments(self, prompt: str) -> list[str]:
        """Stretches of a prompt to look for where the whole is not there, with those that reach furthest first."""
        atoms = self._atom.findall(prompt)
        words = [at for at, atom in enumerate(atoms) if atom.isalnum()]
        starts = sorted({*self._controls(atoms), *words[-3:]})
        return ["".join(atoms[start:end]) for end in range(len(atoms), 0, -1) for start in starts if start < end]

    def _end(self, text: str, last: ChatText, following: ChatText | None) -> int:
        role, limit = (following.role, following.start) if following else (None, len(text))
        is_call = last.kind == "call"
        stop = self._stop(is_call, role)
        # A call's arguments come after its marker and may spell the stop token, so there the last one counts.
        found = (text.rfind if is_call else text.find)(stop, last.end, limit) if stop else -1
        if found < 0 and stop:  # some templates write a message's text after its calls
            stop = self._stop(not is_call, role) if "tool_calls" in self.template.calling else ""
            found = text.rfind(stop, last.end, limit) if stop else -1
        if found >= 0:
            return found + len(stop)
        if is_call and role not in (ASSISTANT, None):
            cause = f"the chat template writes no token that ends the tool call of message {last.message}"
            raise SampleError(f"{cause}. {OWN_MASK}")
        return last.end if following else len(text)

    @memoized
    def _stop(self, is_call: bool, next_role: str | None) -> str:
        """The text at which generation stops, when a message of `next_role` follows or (None) the chat ends."""
        # What closes a turn is written both in the middle of a chat and at its end. What comes after that opens
        # the next message, or closes the whole chat.
        at_end = self._tail(is_call, None) or []
        in_middle = self._tail(is_call, next_role) if next_role else None
        if in_middle is None:
            in_middle = self._tail(is_call, TOOL if is_call else USER) or []
        closing = _shared(in_middle, at_end)
        if is_call:
            answer_at_end = self._tail(False, None) or []
            answers_close = _has_text(_shared(self._tail(False, USER) or [], answer_at_end))
            is_closed = answers_close or (_has_text(answer_at_end) and not _has_text(at_end[len(closing) :]))
        else:
            is_closed = _has_text(closing)
        if not is_closed:  # the last turn has a stop token of its own, or the next role's opening token is the stop
            closing += self._first_token((in_middle if next_role else at_end)[len(closing) :], or_word=not closing)
        if self._eos in closing:
            return str(self._eos)
        controls = self._controls(closing)
        if is_call and not controls:
            return self._stop(False, next_role)
        stop = "".join(closing[max(controls, default=0) :])
        return stop.strip() or stop

    def _tail(self, is_call: bool, next_role: str | None) -> list[str] | None:
        """What the template writes between an answer's text and the next message's; None if it takes no such chat."""
        following = [{"role": next_role, "content": SECOND}] if next_role else []
        text = self.template.probe(QUESTION, self.template.calling if is_call else ANSWER, *following)
        _, found, tail = text.rpartition(ANSWER["content"])
        if not found or (next_role and SECOND not in tail):
            return None
        if not (next_role or self._has_generation_prompt):  # some end every chat with the prompt, asked for or not
            prompt = self._atom.findall(self._prompt(False, ()))
            header = prompt[len(self._first_token(prompt, or_word=False)) :]
            tail = tail.removesuffix("".join(header)) if _has_text(header) else tail
        return self._atom.findall(tail.partition(SECOND)[0])

    def _controls(self, atoms: list[str]) -> list[int]:
        return [at for at, atom in enumerate(atoms) if self._control.fullmatch(atom)]

    def _first_token(self, atoms: list[str], or_word: bool) -> list[str]:
        """The leading white space and the control token (or the word) after it; nothing if something else comes."""
        first = next((at for at, atom in enumerate(atoms) if atom.strip()), len(atoms))
        return atoms[: first + 1] if or_word or first in self._controls(atoms) else []


def _after_prompt(text: str, end: int, first: ChatText, is_whole: bool) -> int:
    """The turn's start, given where the prompt's text ends. They differ where an empty block follows the prompt."""
    closing = _CLOSING_TAG.match(text, end, first.start)
    if closing is None:
        return end
    if is_whole:  # "<think>\n" before "\n</think>": tokenizers keep the run of white space together
        return closing.start(1) if text[end - 1].isspace() else end
    opening = f"<{closing[2]}>"  # "<think>\n" against "<think></think>": this prompt did not open the block
    return end - len(opening) if text.endswith(opening, 0, end) else end


def _shared(first: list[str], second: list[str]) -> list[str]:
    return first[: shared_start([first, second])]


def _has_text(atoms: list[str]) -> bool:
    return any(map(str.strip, atoms))
