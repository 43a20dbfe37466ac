"""How a batch looks in a terminal: its keys and masks, its tokens in tables, and a chat as the model reads it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, cast

from varlen.cli.reports import counted
from varlen.cli.terminal import Terminal
from varlen.errors import brief

if TYPE_CHECKING:
    from varlen.features.tokenizers import Tokenizer
    from varlen.inspection.show.samples import SampleView
    from varlen.inspection.show.showing import View

_AROUND = 12  # the steps that are printed on each side of a cut, or of a change in what is learned
_LONGEST = 1000  # characters of a chat's passage that are printed without --all
_LONG_RUN = 8  # so many of one special token, as a picture has, are written once with their number


def print_batch(terminal: Terminal, view: View) -> None:
    terminal.say(f"A batch of {counted(view.batch.size, 'sample')}", "bold")
    rows: list[tuple[object, ...]] = []
    for key, value in view.batch.items():
        if hasattr(value, "shape"):
            values = brief(value.tolist()) if value.ndim == 1 or value.numel() <= 16 else ""
            rows.append((key, list(value.shape), str(value.dtype).removeprefix("torch."), values))
        else:
            rows.append((key, "", type(value).__name__, brief(value)))
    terminal.table(["key", "shape", "dtype", "values"], rows, "<<<<")
    for place, cause in view.left_out:
        terminal.say(f"Left out, {place}: {cause}", "yellow")
    for name, samples in view._fields.items():
        if not view.recipe.fields[name].follows:
            terminal.say()
            terminal.say(f"{name}: mask (█ real, · padding)", "bold")
            terminal.table([], list(map(_mask_row, samples)), "<<><")
    terminal.say()


def _mask_row(sample: SampleView) -> tuple[str, ...]:
    """Its place, its mask, its size, and what was cut."""
    cells = min(sample.width, 40)
    edges = pairwise(at * sample.width / max(cells, 1) for at in range(cells + 1))
    mask = "".join("█" if max(low, sample.start) < min(high, sample.stop) else "·" for low, high in edges)
    size, cuts = f"{len(sample.values):,} of {sample.width:,}", [f"{sample.cut:,} cut"] if sample.cut else []
    if middle := sample.middle:
        size = "{} × {} of {} × {}".format(*middle.box.kept, *middle.plane) if sample.before == 1 else size
        cuts += ["plane {} × {} cut to {} × {}".format(*middle.box.size, *middle.box.kept)] if middle.box.is_cut else []
    return sample.place, mask, size, ", ".join(cuts)


def print_tokens(terminal: Terminal, view: View, whole: bool) -> None:
    """A table for each sample of each field of ids. Tags stand beside the tokens that they follow."""
    fields = view.recipe.fields
    ids = {name: samples for name, samples in view._fields.items() if samples[0].member.kind.tokenized}
    for name in (name for name in ids if fields[name].follows not in ids):
        for at, sample in enumerate(ids[name]):
            terminal.say(f"{name}, {sample.place}", "bold")
            tags = {other: ids[other][at] for other in ids if fields[other].follows == name}
            if is_chat := fields[name].option("chat"):
                terminal.passage(_passages(sample, whole))
                terminal.say()
            if whole or tags or not is_chat:
                # The first tags are the targets of a field that has none of its own.
                labels = [other for other in tags if tags[other].member.kind.holds_labels and not sample.member.targets]
                taught = tags.pop(labels[0]) if labels else sample
                rows = list(_token_rows(sample, taught, list(tags.values()), whole, view.recipe.batching.pack is None))
                styles = ["dim" if len(row) == 3 else "green" if row[4] == "yes" else "" for row in rows]
                header = ["position", "id", "token", "target", "learned", *tags]
                terminal.table(header, rows, ">>".ljust(len(header), "<"), styles)
                terminal.say()
    if any(fields[name].option("chat") for name in ids):
        terminal.say("What stands between ⟦ and ⟧ is learned. --all prints long texts whole, and a row for each token.")
    if any(
        (each := field.option("targets")) and each.objective == "causal" and not each.shift for field in fields.values()
    ):
        terminal.say("Targets are not shifted: the model predicts each from the tokens before it.")


def _token_rows(
    sample: SampleView, taught: SampleView, others: list[SampleView], whole: bool, padded: bool
) -> Iterator[tuple[str, ...]]:
    """A row for each step that is shown. One of three cells stands for padding, a cut, or steps that are not."""

    def padding(start: int, stop: int) -> list[tuple[str, ...]]:
        span = f"{start}-{stop - 1}" if stop - start > 1 else str(start)
        return [(span, "", "(padding)")] if padded and stop > start else []

    size, gaps, learned = len(sample.values), sample.gaps, taught.learned
    edges = [0, size, *gaps, *[at for at in range(1, size) if learned[at] != learned[at - 1]][:8]]
    shown = {at for edge in edges for at in range(edge - _AROUND, edge + _AROUND)}
    yield from padding(0, sample.start)
    for is_shown, run in groupby(range(size), lambda at: whole or size <= 8 * _AROUND or at in shown):
        if not is_shown:
            yield "...", "", f"({len(list(run)):,} more; --all prints them)"
        for at in run if is_shown else ():
            if at in gaps:
                yield "", "", f"({gaps[at]:,} cut)"
            texts = sample.tokens[at], taught.targets[at], "yes" if learned[at] else "no"
            cells = (text or "-" for text in (*texts, *(other.tokens[at] for other in others)))
            yield str(sample.start + at), str(int(sample.values[at])), *cells
    if size in gaps:
        yield "", "", f"({gaps[size]:,} cut)"
    yield from padding(sample.stop, sample.width)


def _passages(sample: SampleView, whole: bool) -> Iterator[tuple[str, str]]:
    """A chat's text, in pieces that are learned or not, each with its style."""
    ids, gaps, targets = sample.values.tolist(), sample.gaps, sample.member.targets
    learned = [False, *sample.learned] if targets and targets.shift else sample.learned  # under the token before
    changes = (at for at in range(1, len(ids)) if learned[at] != learned[at - 1])
    for start, stop in pairwise([*sorted({0, len(ids), *changes, *gaps}), len(ids)]):
        if start in gaps:
            yield f"[{gaps[start]:,} tokens cut]", "red"
        text, ends = _decoded(cast("Tokenizer", sample.member.tokenizer), ids, start, stop), _LONGEST // 2
        if len(text) > _LONGEST and not whole:
            text = f"{text[:ends]}[… {len(text) - 2 * ends:,} characters not shown …]{text[-ends:]}"
        yield (f"⟦{text}⟧", "green") if text and learned[start] else (text, "")


def _decoded(tokenizer: Tokenizer, ids: list[int], start: int, stop: int) -> str:
    def decode(first: int, end: int) -> str:
        # With the token before them, since SentencePiece drops the space that opens a text.
        context, text = (tokenizer.decode(ids[max(first - 1, 0) : each]) for each in (first, end))
        return text[len(context) :] if text.startswith(context) else tokenizer.decode(ids[first:end])

    pieces, first, at = [], start, start
    for token, run in groupby(ids[start:stop]):
        count = len(list(run))
        if count >= _LONG_RUN and token in tokenizer.special:
            pieces.append(f"{decode(first, at + 1)}×{count}")
            first = at + count
        at += count
    return "".join([*pieces, decode(first, stop)])
