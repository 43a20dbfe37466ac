"""How a suggestion, a report and measured lengths look in a terminal."""

from __future__ import annotations

from dataclasses import astuple
from typing import TYPE_CHECKING

from varlen.cli.terminal import Terminal

if TYPE_CHECKING:
    from varlen.inspection.check.report import Report
    from varlen.inspection.suggest.suggesting import Profile, Suggestion
    from varlen.loading import Lengths

_BAR = 36


def counted(number: int, noun: str, ending: str = "s") -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}{ending}"


def _bytes(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 3)
    return f"{size / 1000**power:.1f} {' kMG'[power]}B" if power else f"{size} bytes"


def print_suggestion(terminal: Terminal, suggestion: Suggestion) -> None:
    terminal.say(counted(suggestion.samples, "sample"))
    rows = [(name, each.kind, each.found, each.policy) for name, each in suggestion.fields.items()]
    terminal.table(["field", "kind", "found", "policy"], rows, "<<<<")
    for key, reason in suggestion.left_out.items():
        terminal.say(f"Left out, {key}: {reason}.")
    for name, profile in suggestion.fields.items():
        if profile.quantiles:
            _print_profile(terminal, name, profile)
    if suggestion.warning:
        terminal.say(f"Warning: {suggestion.warning}", "yellow")
    terminal.say()


def _print_profile(terminal: Terminal, name: str, profile: Profile) -> None:
    terminal.say()
    terminal.say(f"{name}: length in {profile.unit}", "bold")
    terminal.table(profile.quantiles, [profile.quantiles.values()], ">" * 6)
    terminal.say()
    most = max(count for _, _, count in profile.histogram)
    bars = ["█" * round(_BAR * count / most) or ("▏" if count else "") for _, _, count in profile.histogram]
    terminal.table([], [(low, "to", high, n, bar) for (low, high, n), bar in zip(profile.histogram, bars)], "><>><")
    terminal.say()
    if costs := [(*astuple(cost), "suggested" if cost.policy == profile.policy else "") for cost in profile.costs]:
        terminal.table(["policy", "max", "padding", "data lost", "samples cut", "dropped", ""], costs, "<>>>>><")
        terminal.say("  Padding is that of random batches of 32; build_loader's have far less.")


def print_report(terminal: Terminal, report: Report) -> None:
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in report.reasons.items())
    rejected = f"{report.rejected:,} rejected" + (f" ({reasons})" if reasons else "")
    terminal.say(f"{counted(report.samples, 'sample')}, {rejected}", "bold")
    keys = ["kind", "policy", "min", "median", "max", "cropped", "padding_rate", "unknown_rate"]
    rows = [(name, *map((each | each.get("lengths", {})).get, keys)) for name, each in report.fields.items()]
    terminal.table(["field", *keys[:5], "cut", "padding", "unknown"], rows, "<<<>>>>>>")
    if (batches := report.batches).get("count"):
        count, shapes = counted(batches["count"], "batch", "es"), counted(batches["shapes"], "distinct shape")
        terminal.say(f"An epoch has {count} of {shapes}; the largest batch takes {_bytes(batches['largest_bytes'])}.")
        if batches["assumed"]:
            terminal.say(f"Assumed: {batches['assumed']}.")
    terminal.say()
    totals = {"error": 0, "warning": 0}
    for finding in report.findings:
        terminal.say(finding, "red" if finding.level == "error" else "yellow")
        if finding.more:
            terminal.say(f"  ... and {finding.more:,} more have this problem")
        totals[finding.level] += 1 + finding.more
    summary = ", ".join(counted(count, level) for level, count in totals.items())
    terminal.say(summary, "bold green" if report.ok else "bold red")


def print_lengths(terminal: Terminal, lengths: Lengths) -> None:
    kept = ~lengths.rejected
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in lengths.reasons.items())
    rejected = f"; rejected: {reasons}" if reasons else ""
    terminal.say(f"{len(lengths):,} samples, {kept.sum():,} kept{rejected}", "bold")
    rows = []
    for name in lengths.fields if kept.any() else ():
        steps = lengths[name][kept]
        steps.sort()
        rows.append([name, *steps[[0, len(steps) // 2, -1]].tolist(), int(steps.sum(dtype=int))])
    terminal.table(["field", "shortest", "median", "longest", "all steps"], rows, "<>>>>")
