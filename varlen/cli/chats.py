"""Printing a chat as the model reads it."""

from __future__ import annotations

from collections.abc import Sequence

from varlen.cli.terminal import Terminal
from varlen.inspection.show.chats import ChatPassage

LEGEND = "What stands between ⟦ and ⟧ is learned. --all prints long texts whole, and a row for each token."
_LONGEST = 1000  # characters of a passage that are printed without --all


def print_chat(terminal: Terminal, passages: Sequence[ChatPassage], whole: bool) -> None:
    pieces = []
    for text, is_learned, cut in passages:
        if cut:
            pieces.append((f"[{cut:,} tokens cut]", "red"))
        if len(text) > _LONGEST and not whole:
            ends = _LONGEST // 2
            text = f"{text[:ends]}[… {len(text) - 2 * ends:,} characters not shown …]{text[-ends:]}"
        pieces.append((f"⟦{text}⟧", "green") if is_learned else (text, ""))
    terminal.passage(pieces)
